// Package layers lets github.com/google/gopacket decode and serialize RoCEv2.
//
// Importing it makes gopacket decode UDP port 4791 as [RoCEv2], one layer that
// holds the BTH, the extension headers that its opcode calls for, and the
// ICRC. The message's bytes follow as a [gopacket.Payload]. For another port,
// pass [LayerTypeRoCEv2] to gopacket's layers.RegisterUDPPortLayerType.
package layers

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/gopacket"
	golayers "github.com/google/gopacket/layers"

	"github.com/goroce/goroce/bth"
)

// LayerTypeRoCEv2 is the type of the [RoCEv2] layer. Its number is the port's.
var LayerTypeRoCEv2 = gopacket.RegisterLayerType(bth.UDPPort,
	gopacket.LayerTypeMetadata{Name: "RoCEv2", Decoder: gopacket.DecodeFunc(decode)})

func init() { golayers.RegisterUDPPortLayerType(bth.UDPPort, LayerTypeRoCEv2) }

var errNoOuterLayers = errors.New("layers: the ICRC covers the IP and UDP headers: call SetLayersForICRC first")

// RoCEv2 is the transport headers and the trailer of a packet. It works with
// [gopacket.DecodingLayerParser] and with [gopacket.SerializeLayers].
//
// Decoding sets Payload. Serializing ignores it and, as every gopacket layer
// does, wraps the layers that follow.
type RoCEv2 struct {
	bth.Packet
	ICRC uint32

	datagram []byte // the UDP payload that was decoded
	network  gopacket.NetworkLayer
	udp      *golayers.UDP
}

func decode(data []byte, p gopacket.PacketBuilder) error {
	r := new(RoCEv2)
	if err := r.DecodeFromBytes(data, p); err != nil {
		return err
	}
	p.AddLayer(r)
	return p.NextDecoder(r.NextLayerType())
}

// LayerType returns [LayerTypeRoCEv2].
func (r *RoCEv2) LayerType() gopacket.LayerType { return LayerTypeRoCEv2 }

// CanDecode returns [LayerTypeRoCEv2].
func (r *RoCEv2) CanDecode() gopacket.LayerClass { return LayerTypeRoCEv2 }

// NextLayerType returns [gopacket.LayerTypePayload].
func (r *RoCEv2) NextLayerType() gopacket.LayerType { return gopacket.LayerTypePayload }

// LayerContents returns the decoded BTH and extension headers.
func (r *RoCEv2) LayerContents() []byte {
	return r.datagram[:min(r.Opcode.HeaderLen(), len(r.datagram))]
}

// LayerPayload returns the decoded payload, without pad and ICRC.
func (r *RoCEv2) LayerPayload() []byte { return r.Payload }

// DecodeFromBytes fills r from a whole UDP payload, to which it keeps a
// reference. It does not check the ICRC; [RoCEv2.VerifyICRC] does.
func (r *RoCEv2) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	r.Packet, r.ICRC, r.datagram = bth.Packet{}, 0, nil
	if err := r.Decode(data); err != nil {
		if errors.Is(err, bth.ErrTruncated) {
			df.SetTruncated()
		}
		return err
	}
	r.ICRC, r.datagram = binary.LittleEndian.Uint32(data[len(data)-bth.ICRCLen:]), data
	return nil
}

// SetLayersForICRC names the IPv4 or IPv6 layer and the UDP layer around r,
// which the ICRC covers. They are read when the ICRC is computed.
func (r *RoCEv2) SetLayersForICRC(network gopacket.NetworkLayer, udp *golayers.UDP) {
	r.network, r.udp = network, udp
}

// VerifyICRC reports whether the bytes that r was decoded from end with their
// correct ICRC. It needs [RoCEv2.SetLayersForICRC].
func (r *RoCEv2) VerifyICRC() (bool, error) {
	envelope, err := r.envelope()
	if err != nil {
		return false, err
	}
	return envelope.Verify(r.datagram), nil
}

// SerializeTo puts the headers before the bytes in b, and the pad and ICRC
// after them. FixLengths sets PadCount. ComputeChecksums sets ICRC and needs
// [RoCEv2.SetLayersForICRC]. Without them, both are written as they stand.
func (r *RoCEv2) SerializeTo(b gopacket.SerializeBuffer, opts gopacket.SerializeOptions) error {
	if opts.FixLengths {
		r.PadCount = bth.PadFor(len(b.Bytes()))
	}
	headers, err := b.PrependBytes(r.Opcode.HeaderLen())
	if err != nil {
		return err
	}
	r.AppendHeaders(headers[:0])
	trailer, err := b.AppendBytes(int(r.PadCount&3) + bth.ICRCLen)
	if err != nil {
		return err
	}
	clear(trailer)
	if opts.ComputeChecksums {
		envelope, err := r.envelope()
		if err != nil {
			return err
		}
		r.ICRC = envelope.ICRC(b.Bytes()[:len(b.Bytes())-bth.ICRCLen])
	}
	binary.LittleEndian.PutUint32(trailer[len(trailer)-bth.ICRCLen:], r.ICRC)
	return nil
}

// envelope returns the fields of the outer layers that the ICRC covers.
func (r *RoCEv2) envelope() (e bth.Envelope, err error) {
	if r.network == nil || r.udp == nil {
		return e, errNoOuterLayers
	}
	var src, dst netip.Addr
	switch ip := r.network.(type) {
	case *golayers.IPv4:
		if len(ip.Options) > 0 || ip.FragOffset != 0 || ip.Flags&^golayers.IPv4DontFragment != 0 {
			return e, bth.ErrNotUDP
		}
		e.ID, e.MayFragment = ip.Id, ip.Flags == 0
		src, _ = netip.AddrFromSlice(ip.SrcIP.To4())
		dst, _ = netip.AddrFromSlice(ip.DstIP.To4())
	case *golayers.IPv6:
		if ip.HopByHop != nil || ip.NextHeader != golayers.IPProtocolUDP {
			return e, bth.ErrNotUDP
		}
		src, _ = netip.AddrFromSlice(ip.SrcIP.To16())
		dst, _ = netip.AddrFromSlice(ip.DstIP.To16())
	}
	if !src.IsValid() || !dst.IsValid() {
		return e, fmt.Errorf("layers: the ICRC needs an IPv4 or IPv6 layer with both addresses set, got %T", r.network)
	}
	e.Src = netip.AddrPortFrom(src, uint16(r.udp.SrcPort))
	e.Dst = netip.AddrPortFrom(dst, uint16(r.udp.DstPort))
	return e, nil
}
