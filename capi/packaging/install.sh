#!/usr/bin/env bash
# The recipe of `make install`: install.sh LIBRARY SONAME VERSION, with PREFIX, LIBDIR and DESTDIR in the environment.
set -euo pipefail
umask 022
library=$1 soname=$2 version=$3
templates=$(dirname "$0")

if [[ -z $PREFIX || ! $LIBDIR =~ ^[[:alnum:]_-]+(/[[:alnum:]_-]+)*$ ]]; then
  echo "make install needs a PREFIX, and a LIBDIR relative to it, as in: PREFIX=/usr/local LIBDIR=lib64" >&2
  exit 1
fi
# Not every shell expands the tilde in PREFIX=~/folder.
prefix=${PREFIX/#\~\//"$HOME/"}
root=${DESTDIR:+$DESTDIR/}$prefix
lib=$root/$LIBDIR

# The loader searches /usr by itself, and distributions refuse programs that name it.
rpath='-Wl,-rpath,${libdir} '
[[ ${prefix%/} != /usr ]] || rpath=

fill() {
  sed -e "s|@VERSION@|$version|" -e "s|@SONAME@|$soname|" -e "s|@RPATH@|$rpath|" -e "s|@LIBDIR@|$LIBDIR|" \
    -e "s|@LIBDIR_TO_PREFIX@|$(sed -E 's|[^/]+|..|g' <<<"$LIBDIR")|" "$templates/$1.in" >"$2/$1"
}

mkdir -p -- "$root/include/gradwire" "$lib/pkgconfig" "$lib/cmake/gradwire"
install -m 644 -- include/gradwire.h include/gradwire.hpp "$root/include"
install -m 644 -- include/gradwire/*.hpp "$root/include/gradwire"
install -m 755 -- "$library" "$lib/libgradwire.so.$version"
ln -sfn -- "libgradwire.so.$version" "$lib/$soname"
ln -sfn -- "$soname" "$lib/libgradwire.so"
fill gradwire.pc "$lib/pkgconfig"
fill gradwire-config.cmake "$lib/cmake/gradwire"
fill gradwire-config-version.cmake "$lib/cmake/gradwire"
echo "Installed gradwire $version in $root"
