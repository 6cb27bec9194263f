package seal

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
)

var secret = Secret{1, 2, 3}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func standardGCM(key []byte) cipher.AEAD {
	block, _ := aes.NewCipher(key)
	gcm, _ := cipher.NewGCM(block)
	return gcm
}

func TestMessagesAreStandardGCMWithCountedNoncesAndKeysThatChange(t *testing.T) {
	sender, receiver, next, count := NewCipher(secret), NewCipher(secret), secret[:], byte(0)
	for range 3 {
		derived, _ := hkdf.Expand(sha256.New, next, "gradwire traffic key", 60)
		next = derived[28:]
		for _, size := range []int{4, 64, 1000, MaxRecordBytes, MaxRecordBytes} {
			plain, sealed, nonce := noise(0, size), make([]byte, size+TagBytes), slices.Clone(derived[16:28])
			nonce[11] ^= count
			count++
			sender.Seal(sealed, plain)
			if !bytes.Equal(sealed, standardGCM(derived[:16]).Seal(nil, nonce, plain, nil)) {
				t.Fatalf("message %d differs", count)
			}
			if err := receiver.Open(sealed, sealed); err != nil || !bytes.Equal(sealed[:size], plain) {
				t.Fatalf("message %d did not open: %v", count, err)
			}
		}
		if used := bytesPerKey - sender.bytesLeft; used < 2*MaxRecordBytes || sender.bytesLeft != receiver.bytesLeft {
			t.Fatalf("the ends count %d and %d bytes left", sender.bytesLeft, receiver.bytesLeft)
		}
		sender.bytesLeft, receiver.bytesLeft = 0, 0
	}
}

const bufferBytes = 2 * MaxRecordBytes

// sealAll gives each part's records.
func sealAll(parts ...[]byte) (records [][]byte) {
	writer := NewWriter(secret, make([]byte, bufferBytes))
	for _, part := range parts {
		var sealed []byte
		for len(part) > 0 {
			part = part[writer.Add(part):]
			sealed = append(sealed, writer.Pending()...)
			writer.Sent(len(writer.Pending()))
		}
		records = append(records, sealed)
	}
	return records
}

// openAll receives a stream in pieces of the sizes that next gives.
func openAll(stream []byte, next func() int) (plain []byte, err error) {
	reader, out := NewReader(secret, make([]byte, bufferBytes)), make([]byte, MaxRecordBytes)
	for err == nil && (len(stream) > 0 || reader.Ready()) {
		if !reader.Ready() {
			count := copy(reader.Space(), stream[:min(len(stream), next())])
			reader.Received(count)
			stream = stream[count:]
		}
		var count int
		count, err = reader.Next(out)
		plain = append(plain, out[:count]...)
	}
	return plain, err
}

func whole() int { return bufferBytes }

func TestAStreamArrivesHoweverItIsCut(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := func() int { return 1 + random.IntN(4*MaxRecordBytes>>random.IntN(18)) }
		var parts [][]byte
		for index := range byte(20) {
			parts = append(parts, noise(index, size()))
		}
		if plain, err := openAll(slices.Concat(sealAll(parts...)...), size); err != nil || !bytes.Equal(plain, slices.Concat(parts...)) {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

func TestEveryChangedByteIsAnErrorAtOnce(t *testing.T) {
	first := noise(1, 10)
	records := sealAll(first, noise(2, 600))
	for bit := 0; bit < 8*len(records[1]); bit += 7 { // some of every byte
		changed := slices.Clone(records[1])
		changed[bit/8] ^= 1 << (bit % 8)
		if plain, err := openAll(slices.Concat(records[0], changed), whole); !errors.Is(err, ErrAltered) || !bytes.Equal(plain, first) {
			t.Fatalf("bit %d: %d bytes came, and %v", bit, len(plain), err)
		}
	}
}

func TestARecordThatIsDroppedRepeatedOrMovedIsAnError(t *testing.T) {
	same := noise(1, 100)
	records := sealAll(same, same, same)
	for _, order := range [][]int{{0, 2}, {0, 0}, {0, 2, 1}} {
		var stream []byte
		for _, index := range order {
			stream = append(stream, records[index]...)
		}
		if plain, err := openAll(stream, whole); !errors.Is(err, ErrAltered) || !bytes.Equal(plain, same) {
			t.Errorf("%v: %d bytes came, and %v", order, len(plain), err)
		}
	}
}

func TestALengthOutOfBoundsIsRefused(t *testing.T) {
	for _, length := range [][]byte{{0, 0, 0, 0}, {1, 0, 1, 0}, {255, 255, 255, 255}} {
		prefix := make([]byte, prefixBytes)
		NewCipher(secret).Seal(prefix, length)
		if _, err := openAll(prefix, whole); err == nil {
			t.Errorf("%v was accepted", length)
		}
	}
}

func BenchmarkRecord(b *testing.B) {
	sender, receiver := NewCipher(secret), NewCipher(secret)
	plain, sealed := noise(0, MaxRecordBytes), make([]byte, MaxRecordBytes+TagBytes)
	b.SetBytes(2 * MaxRecordBytes)
	for b.Loop() {
		sender.Seal(sealed, plain)
		if err := receiver.Open(plain, sealed); err != nil {
			b.Fatal(err)
		}
	}
}
