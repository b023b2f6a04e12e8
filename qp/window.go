package qp

import (
	"errors"
	"sync/atomic"

	"github.com/goroce/goroce/bth"
)

// A WindowType says how a memory window is bound and unbound.
type WindowType uint8

const (
	// WindowType1 serves every queue pair of its domain. It can be bound
	// again at any time, and binding it to no bytes unbinds it.
	WindowType1 WindowType = 1
	// WindowType2 serves only the queue pair that bound it. It must be
	// invalidated, by either side, before it is bound again.
	WindowType2 WindowType = 2
)

// A Window is a key that work requests can point at parts of regions.
type Window struct {
	slot *slot
	pd   PD
	kind WindowType
	tag  atomic.Uint32 // low byte of the latest key
}

// AllocWindow returns an unbound window.
func (k *Keys) AllocWindow(pd PD, kind WindowType) (*Window, error) {
	if kind != WindowType1 && kind != WindowType2 {
		return nil, invalid("memory window type %d; the types are 1 and 2", kind)
	}
	key := k.unusedKey()
	w := &Window{slot: k.add(key), pd: pd, kind: kind}
	w.tag.Store(uint32(key))
	return w, nil
}

// FreeWindow ends all use of w.
func (k *Keys) FreeWindow(w *Window) {
	if !w.slot.freed {
		k.remove(w.slot)
	}
}

// Binding describes the window pointed at data, a part of parent, under a new
// key. It takes effect when an OpBind request that carries it is executed.
func (w *Window) Binding(parent *Region, data []byte, access Access) (*Region, error) {
	if err := access.validate(); err != nil {
		return nil, err
	}
	offset, inside := parent.offsetOf(data)
	switch {
	case parent.revoked || w.slot.freed:
		return nil, invalid("the window or the region is closed")
	case !inside:
		return nil, invalid("the bytes to bind are not inside the region")
	case parent.pd != w.pd:
		return nil, invalid("the window and the region are in different protection domains")
	case parent.access&WindowBind == 0:
		return nil, invalid("the region was registered without WindowBind")
	case access&(RemoteWrite|RemoteAtomic) != 0 && parent.access&LocalWrite == 0:
		return nil, invalid("a writable window needs a region with LocalWrite")
	}
	return &Region{
		data: data, addr: parent.addr + uint64(offset), access: access, pd: w.pd, persist: parent.persist,
		key:    bth.RKey(w.slot.index)<<8 | bth.RKey(uint8(w.tag.Add(1))),
		window: w, parent: parent,
	}, nil
}

func (q *QP) bind(binding *Region) bool {
	w := binding.window
	switch {
	case w.slot.freed || binding.parent.revoked:
		return false
	case w.kind == WindowType2:
		binding.qp = q
		return w.slot.grant.CompareAndSwap(nil, binding)
	case len(binding.data) == 0:
		binding = nil
	}
	w.slot.grant.Store(binding)
	return true
}

var errNotInvalidatable = errors.New("only the key of a bound type 2 window can be invalidated")

// invalidate unbinds a type 2 window. A peer can do so only through the queue
// pair that bound it; the application, through any in the domain.
func (q *QP) invalidate(key bth.RKey, byPeer bool) error {
	s := q.config.Keys.slots[indexOf(key)]
	if s == nil {
		return errUnknownKey
	}
	r := s.grant.Load()
	switch {
	case r == nil || r.key != key:
		return errUnknownKey
	case r.window == nil || r.window.kind != WindowType2:
		return errNotInvalidatable
	case r.pd != q.config.PD || byPeer && r.qp != q:
		return errForeignKey
	}
	s.grant.CompareAndSwap(r, nil)
	return nil
}
