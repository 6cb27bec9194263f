package core

// Version is the release's number. setup.py and the Makefile read it from here.
const Version = "0.1.0"
