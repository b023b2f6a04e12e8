// Package layout holds only tests of the module's shape: which packages may
// import which, which must stay free of I/O, and that the manual fits the code.
package layout
