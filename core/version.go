// Package core holds what knows nothing of keys, in its subpackages. It has only the version itself.
package core

// Version is the release's number. setup.py and the Makefile read it from here.
const Version = "0.1.0"
