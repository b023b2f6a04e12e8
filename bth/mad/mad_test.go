package mad_test

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/gopacket/pcapgo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/bth/mad"
)

type captured struct {
	bth.Envelope
	data []byte
}

// capturedMADs returns what was sent to QP1 in the captures that match pattern.
func capturedMADs(t testing.TB, pattern string) (all []captured) {
	const ethernetLen = 14
	names, err := filepath.Glob("../../testdata/captures/" + pattern + ".pcap")
	require.NoError(t, err)
	for _, name := range names {
		file, err := os.ReadFile(name)
		require.NoError(t, err)
		r, err := pcapgo.NewReader(bytes.NewReader(file))
		require.NoError(t, err)
		for {
			frame, _, err := r.ReadPacketData()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			var e bth.Envelope
			var p bth.Packet
			payload, err := e.Decode(frame[ethernetLen:])
			if err == nil && e.Dst.Port() == bth.UDPPort && p.Decode(payload) == nil && p.DestQP == bth.ManagementQPN {
				all = append(all, captured{e, p.Payload})
			}
		}
	}
	require.NotEmpty(t, all)
	return all
}

func decodeAs[M mad.Message](t *testing.T, c captured) M {
	_, m, err := mad.Decode(c.data)
	require.NoError(t, err)
	require.IsType(t, *new(M), m)
	return m.(M)
}

func TestCapturesRoundTrip(t *testing.T) {
	seen := map[string]bool{}
	for _, c := range capturedMADs(t, "*") {
		h, m, err := mad.Decode(c.data)
		require.NoError(t, err)
		assert.Equal(t, c.data, mad.Append(nil, h.TID, m), h.Attribute)
		seen[h.Attribute.String()] = true
	}
	for _, name := range []string{"REQ", "REP", "RTU", "REJ", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP"} {
		assert.True(t, seen[name], name)
	}
}

func TestRpingHandshake(t *testing.T) {
	for _, name := range []string{"rping-ipv4", "rping-ipv6"} {
		all := capturedMADs(t, name)
		req, rep, rtu := decodeAs[*mad.REQ](t, all[0]), decodeAs[*mad.REP](t, all[1]), decodeAs[*mad.RTU](t, all[2])
		assert.Equal(t, "TCP port 7174", req.ServiceID.String())
		assert.Equal(t, all[0].Src.Addr(), req.Path.LocalGID)
		assert.Equal(t, all[0].Dst.Addr(), req.Path.RemoteGID)
		assert.Equal(t, bth.RC, req.Transport)
		assert.Equal(t, bth.DefaultPKey, req.PKey)
		assert.Equal(t, bth.MTU1024, bth.MTUFromCode(req.MTUCode))
		assert.Equal(t, []bth.Timeout{20, 20}, []bth.Timeout{req.LocalTimeout, req.RemoteTimeout})
		assert.Equal(t, []uint8{1, 1, 7, 15}, []uint8{req.ResponderResources, req.InitiatorDepth, req.RetryCount, req.MaxCMRetries})
		assert.Zero(t, req.AlternatePath)
		assert.Equal(t, req.LocalID, rep.RemoteID)
		assert.EqualValues(t, 15, rep.TargetAckDelay)
		assert.Equal(t, mad.IDs{LocalID: req.LocalID, RemoteID: rep.LocalID}, rtu.IDs)

		var ip mad.IPHeader
		rest, err := ip.Decode(req.Private[:])
		require.NoError(t, err)
		assert.Len(t, rest, 56)
		assert.Equal(t, []netip.Addr{req.Path.LocalGID, req.Path.RemoteGID}, []netip.Addr{ip.Src.Addr(), ip.Dst})
		assert.Equal(t, req.Private[:mad.IPHeaderLen], ip.Append(nil))
		assert.Equal(t, (uint32(ip.Src.Port())*31+7174)&0xFFFFF, req.Path.FlowLabel)
	}
}

func TestRejectionAndLookUp(t *testing.T) {
	rej := decodeAs[*mad.REJ](t, capturedMADs(t, "cm-reject")[1])
	assert.Equal(t, "nobody is listening on that port", rej.Reason.String())
	assert.Equal(t, mad.SubjectREQ, rej.Subject)

	all := capturedMADs(t, "udaddy")
	req, rep := decodeAs[*mad.SIDRRequest](t, all[0]), decodeAs[*mad.SIDRReply](t, all[1])
	assert.Equal(t, mad.SpaceUDP.Service(7174), req.ServiceID)
	assert.Equal(t, req.RequestID, rep.RequestID)
	assert.Equal(t, mad.SIDROK, rep.Status)
	assert.Equal(t, mad.UDPQKey, rep.QKey)
}

// No capture holds an MRA.
func TestMRALayout(t *testing.T) {
	b := mad.Append(nil, 9, &mad.MRA{IDs: mad.IDs{LocalID: 1, RemoteID: 2}, Subject: mad.SubjectREP, ServiceTimeout: 24})
	assert.Equal(t, []byte{0, 0x11}, b[16:18])
	assert.Equal(t, []byte{0, 0, 0, 1, 0, 0, 0, 2, 0x40, 0xC0}, b[24:34])
}

func TestDecodeErrors(t *testing.T) {
	good := mad.Append(nil, 7, &mad.RTU{})
	with := func(offset int, value byte) []byte {
		b := bytes.Clone(good)
		b[offset] = value
		return b
	}
	for _, c := range []struct {
		b    []byte
		want error
	}{
		{good[:mad.Len-1], mad.ErrLength},
		{append(bytes.Clone(good), 0), mad.ErrLength},
		{with(1, 0x03), mad.ErrNotCM},
		{with(2, 1), mad.ErrNotCM},
		{with(3, 0x81), mad.ErrNotCM},
		{with(17, byte(mad.AttrLAP)), mad.ErrUnknownAttribute},
	} {
		h, _, err := mad.Decode(c.b)
		assert.ErrorIs(t, err, c.want)
		assert.EqualValues(t, 7, h.TID)
	}
}

func FuzzDecode(f *testing.F) {
	for _, c := range capturedMADs(f, "*") {
		f.Add(c.data)
	}
	for a := mad.AttrREQ; a <= mad.AttrAPR; a++ {
		b := bytes.Repeat([]byte{0xFF}, mad.Len)
		copy(b, mad.Append(nil, 1, &mad.RTU{})[:mad.HeaderLen])
		b[17] = byte(a)
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		h, m, err := mad.Decode(b)
		if err != nil {
			return
		}
		out := h.Append(nil, m)
		for i := range out {
			require.Zero(t, out[i]&^b[i], "byte %d gained a bit", i)
		}
		h2, m2, err := mad.Decode(out)
		require.NoError(t, err)
		require.Equal(t, h, h2)
		require.Equal(t, m, m2)
	})
}

func FuzzIPHeader(f *testing.F) {
	for _, addr := range []string{"192.0.2.1:9", "[2001:db8::1]:9"} {
		src := netip.MustParseAddrPort(addr)
		f.Add(mad.IPHeader{Src: src, Dst: src.Addr().Next()}.Append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var h, again mad.IPHeader
		if _, err := h.Decode(b); err != nil {
			return
		}
		_, err := again.Decode(h.Append(nil))
		require.NoError(t, err)
		require.Equal(t, h, again)
	})
}
