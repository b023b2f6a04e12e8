package qp

import (
	"errors"
	"fmt"
)

// Errors from calls, as opposed to the [Status] of work that was accepted.
var (
	ErrInvalid   = errors.New("invalid argument")
	ErrState     = errors.New("wrong queue pair state")
	ErrQueueFull = errors.New("work queue is full: wait for completions, or make the queue deeper")
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// A Status says how a work request ended. The numbers are those of
// ibv_wc_status. Every status but Success serves as an error.
type Status uint8

// The statuses.
const (
	Success              Status = 0
	LocalLengthError     Status = 1
	LocalOperationError  Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	WindowBindError      Status = 6
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
)

var statusTexts = map[Status]struct{ name, advice string }{
	Success:              {"success", ""},
	LocalLengthError:     {"local length error", "the message is longer than the receive buffer"},
	LocalOperationError:  {"local QP operation error", "the queue pair could not carry out the request"},
	LocalProtectionError: {"local protection error", "a buffer's region was deregistered while in use"},
	Flushed:              {"work request flushed", "the queue pair is in the error state"},
	WindowBindError:      {"memory window bind error", "the window or its region is gone, or a type 2 window is still bound"},
	BadResponse:          {"bad response", "the peer's answer does not fit the request; check that both ends use one path MTU"},
	LocalAccessError:     {"local access error", "the peer asked for memory that its key does not grant"},
	RemoteInvalidRequest: {"remote invalid request", "check that both ends use one path MTU, that the peer's receive buffer is large enough and that its QP allows the operation"},
	RemoteAccessError:    {"remote access error", "check the key, address, length and access rights of the peer's region"},
	RemoteOperationError: {"remote operation error", "the peer could not complete the request; check its receive buffers"},
	RetryExceeded:        {"transport retry counter exceeded", "the peer does not answer; check that it is running, its address, QPN and PSN, and that UDP gets through"},
	RNRRetryExceeded:     {"RNR retry counter exceeded", "the peer has no receive posted"},
}

// String returns the status's name.
func (s Status) String() string {
	if text, ok := statusTexts[s]; ok {
		return text.name
	}
	return fmt.Sprintf("status %d", uint8(s))
}

// Error returns the name and the likely cause.
func (s Status) Error() string {
	if advice := statusTexts[s].advice; advice != "" {
		return s.String() + ": " + advice
	}
	return s.String()
}

// failure is a status with a cause more exact than its usual advice.
type failure struct {
	status Status
	cause  string
}

func failed(status Status, format string, args ...any) error {
	return failure{status, fmt.Sprintf(format, args...)}
}

func (f failure) Error() string { return f.status.String() + ": " + f.cause }
func (f failure) Unwrap() error { return f.status }
