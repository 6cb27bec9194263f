// Package core is a running node: it joins a job, holds customers and their requests, and notices who has left.
// It knows nothing of keys.
package core

// Version is the release's number. setup.py and the Makefile read it from here.
const Version = "0.1.0"
