"""How TensorBoard frames each message of an event file.

A record is a little-endian uint64 length, that length's checksum, the message, and the message's
checksum. TensorBoard's own code for this takes longer to import than a short trial takes to run.
"""

_CASTAGNOLI = 0x82F63B78
_MASK = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF


def _remainder(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (_CASTAGNOLI if value & 1 else 0)
    return value


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def checksum(data: bytes) -> int:
    """Return TensorBoard's checksum: CRC-32C, rotated and offset."""
    crc = _ALL_BITS
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= _ALL_BITS
    return (((crc >> 15) | (crc << 17)) + _MASK) & _ALL_BITS


def framed(message: bytes) -> bytes:
    parts = len(message).to_bytes(8, "little"), message
    return b"".join(part + checksum(part).to_bytes(4, "little") for part in parts)
