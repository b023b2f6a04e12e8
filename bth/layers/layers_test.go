package layers_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/gopacket"
	golayers "github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/bth/layers"
)

var fixAll = gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}

func outer() (*golayers.IPv4, *golayers.UDP) {
	ip := &golayers.IPv4{
		Version: 4, Id: 0x1234, Flags: golayers.IPv4DontFragment, TTL: 64, Protocol: golayers.IPProtocolUDP,
		SrcIP: net.IPv4(192, 0, 2, 1), DstIP: net.IPv4(192, 0, 2, 2),
	}
	udp := &golayers.UDP{SrcPort: 0xC000, DstPort: bth.UDPPort}
	_ = udp.SetNetworkLayerForChecksum(ip) // fails only for a layer that is not IP
	return ip, udp
}

func Example() {
	ip, udp := outer()
	send := &layers.RoCEv2{}
	send.BTH = bth.BTH{Opcode: bth.RCSendOnly, PKey: bth.DefaultPKey, DestQP: 0x11, AckReq: true, PSN: 1}
	send.SetLayersForICRC(ip, udp)
	buffer := gopacket.NewSerializeBuffer()
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if err := gopacket.SerializeLayers(buffer, options, ip, udp, send, gopacket.Payload("hello")); err != nil {
		panic(err)
	}

	packet := gopacket.NewPacket(buffer.Bytes(), golayers.LayerTypeIPv4, gopacket.Default)
	got := packet.Layer(layers.LayerTypeRoCEv2).(*layers.RoCEv2)
	got.SetLayersForICRC(packet.NetworkLayer(), packet.TransportLayer().(*golayers.UDP))
	valid, err := got.VerifyICRC()
	fmt.Printf("%v %q ICRC %#x %v %v\n", got.Opcode, got.Payload, got.ICRC, valid, err)
	// Output: RC_SEND_ONLY "hello" ICRC 0xb8ebf956 true <nil>
}

func TestKernelCapturesDecodeAndSerialize(t *testing.T) {
	paths, err := filepath.Glob("../../testdata/captures/*.pcap")
	require.NoError(t, err)
	count := 0
	for _, path := range paths {
		file, err := os.Open(path)
		require.NoError(t, err)
		defer file.Close()
		reader, err := pcapgo.NewReader(file)
		require.NoError(t, err)
		for {
			frame, _, err := reader.ReadPacketData()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			packet := gopacket.NewPacket(frame, reader.LinkType(), gopacket.Default)
			udp, _ := packet.TransportLayer().(*golayers.UDP)
			if udp == nil || udp.DstPort != bth.UDPPort {
				continue
			}
			count++
			require.Nil(t, packet.ErrorLayer(), path)
			r := packet.Layer(layers.LayerTypeRoCEv2).(*layers.RoCEv2)
			r.SetLayersForICRC(packet.NetworkLayer(), udp)
			valid, err := r.VerifyICRC()
			require.NoError(t, err)
			require.True(t, valid, path)
			assert.Contains(t, packet.String(), "RoCEv2")

			r.ICRC, r.PadCount = 0, 0
			buffer := gopacket.NewSerializeBuffer()
			require.NoError(t, gopacket.SerializeLayers(buffer, fixAll, r, gopacket.Payload(r.Payload)))
			require.Equal(t, udp.Payload, buffer.Bytes(), path)

			udp.SrcPort++
			valid, _ = r.VerifyICRC()
			require.False(t, valid)
		}
	}
	assert.Greater(t, count, 361)
}

func TestEveryOpcodeThroughAParser(t *testing.T) {
	ip, udp := outer()
	var got layers.RoCEv2
	parser := gopacket.NewDecodingLayerParser(golayers.LayerTypeIPv4, new(golayers.IPv4), new(golayers.UDP), &got, new(gopacket.Payload))
	for code := range 256 {
		op := bth.Opcode(code)
		if !op.Known() {
			continue
		}
		sent := layers.RoCEv2{Packet: bth.Packet{
			BTH: bth.BTH{Opcode: op, PSN: 7}, DETH: bth.DETH{QKey: 1, SrcQP: 2}, FETH: bth.FETH{Global: true},
			RETH: bth.RETH{Addr: 3, RKey: 4, Length: 5}, AtomicETH: bth.AtomicETH{Addr: 6, RKey: 7, SwapAdd: 8, Compare: 9},
			AETH: bth.AETH{Syndrome: bth.ACK, MSN: 10}, Original: 11, Imm: 12, IETH: 13,
		}}
		sent.SetLayersForICRC(ip, udp)
		buffer := gopacket.NewSerializeBuffer()
		require.NoError(t, gopacket.SerializeLayers(buffer, fixAll, ip, udp, &sent, gopacket.Payload("x")))
		var types []gopacket.LayerType
		require.NoError(t, parser.DecodeLayers(buffer.Bytes(), &types), op)
		assert.Equal(t, sent.AppendHeaders(nil), got.LayerContents(), op)
		assert.Equal(t, sent.AppendHeaders(nil), got.AppendHeaders(nil), op)
		assert.Equal(t, op.Has(bth.HasRETH), got.RETH != bth.RETH{}, "%v keeps nothing of the packet before", op)
		assert.Equal(t, "x", string(got.LayerPayload()))
		assert.Equal(t, sent.ICRC, got.ICRC)
	}
}

func TestSerializeAsItStands(t *testing.T) {
	r := &layers.RoCEv2{ICRC: 0x04030201}
	r.Opcode, r.PadCount = bth.RCSendOnly, 1
	buffer := gopacket.NewSerializeBuffer()
	require.NoError(t, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{}, r, gopacket.Payload("a")))
	assert.Equal(t, []byte{'a', 0, 1, 2, 3, 4}, buffer.Bytes()[bth.BTHLen:])
}

func TestICRCNeedsSoundOuterLayers(t *testing.T) {
	r := new(layers.RoCEv2)
	assert.ErrorContains(t, gopacket.SerializeLayers(gopacket.NewSerializeBuffer(), fixAll, r), "SetLayersForICRC")
	ip, udp := outer()
	r.SetLayersForICRC(ip, udp)
	ip.Flags = golayers.IPv4MoreFragments
	_, err := r.VerifyICRC()
	assert.ErrorIs(t, err, bth.ErrNotUDP)
	ip.Flags, ip.DstIP = 0, nil
	_, err = r.VerifyICRC()
	assert.ErrorContains(t, err, "both addresses")
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte("\x04\x30\xff\xff\x00\x00\x00\x11\x80\x00\x00\x01hello\x00\x00\x00\x56\xf9\xeb\xb8"))
	f.Add([]byte{0x0A})
	f.Fuzz(func(t *testing.T, data []byte) {
		packet := gopacket.NewPacket(data, layers.LayerTypeRoCEv2, gopacket.DecodeOptions{SkipDecodeRecovery: true})
		if r, ok := packet.Layer(layers.LayerTypeRoCEv2).(*layers.RoCEv2); ok {
			require.Len(t, data, len(r.LayerContents())+len(r.LayerPayload())+int(r.PadCount)+bth.ICRCLen)
		} else {
			require.NotNil(t, packet.ErrorLayer())
		}
	})
}
