package engine

// A line is queue pairs waiting for a turn, first come first served. It is
// threaded through the queue pairs, so joining allocates nothing.
type line struct {
	head, tail *QP
	which      int // the index in QP.lines that this line uses
}

type place struct {
	next    *QP
	waiting bool
}

// join does nothing if q is waiting already.
func (l *line) join(q *QP) {
	if q.lines[l.which].waiting {
		return
	}
	q.lines[l.which].waiting = true
	if l.head == nil {
		l.head = q
	} else {
		l.tail.lines[l.which].next = q
	}
	l.tail = q
}

func (l *line) pop() *QP {
	q := l.head
	if l.head = q.lines[l.which].next; l.head == nil {
		l.tail = nil
	}
	q.lines[l.which] = place{}
	return q
}

// leave goes once round the line, which keeps the others in order.
func (l *line) leave(q *QP) {
	if !q.lines[l.which].waiting {
		return
	}
	for last, done := l.tail, false; !done; {
		other := l.pop()
		if done = other == last; other != q {
			l.join(other)
		}
	}
}
