// Package layout holds only tests of the module's shape: which packages may
// import which, and which must stay free of I/O.
package layout
