"""A reader written from docs/format.md alone, slow and plain. It shares no code with the core."""

import struct

MASK = (1 << 64) - 1


def mix(x):
    for step, factor in enumerate((0x85EBCA76, 0xC2B2AE3A, 0xA7D4EB2E)):
        x = (x << 32 | x >> 32) & MASK if step else x
        x ^= (x & 0xFFFFFFFF) * factor
    return x


def checksum(*rows):
    words = [int.from_bytes(row[at : at + 8], "little") for row in rows for at in range(0, len(row), 8)]
    terms = (mix(word ^ (i + 1) * 0x9E3779B97F4A7C15 & MASK) for i, word in enumerate(words))
    return mix(sum(map(len, rows))) + sum(terms) & MASK


class Reader:
    def __init__(self, data, at=0):
        self.data, self.at = data, at

    def take(self, code, count=1):
        layout = f"<{code}" if count == 1 else f"<{count}{code}"
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return list(values)


def read_planes(reader, plain, limbs, count):
    values = [0] * count
    for limb in range(limbs):
        stored = [bit for bit in range(16 * limb, 16 * limb + 16) if plain >> bit & 1]
        for first in range(0, count, 32):
            if len(stored) == 16:
                parts = [part << 16 * limb for part in reader.take("H", 32)]
            else:
                planes = list(zip(stored, reader.take("I", len(stored)), strict=True))
                parts = [sum((plane >> lane & 1) << bit for bit, plane in planes) for lane in range(32)]
            for lane, part in enumerate(parts):
                values[first + lane] |= part
    return values


def read_slots(reader, symbols):
    frequencies = [byte + 1 for byte in reader.take("B", symbols)]
    for symbol in reader.take("B", 16)[: (4096 - sum(frequencies)) // 256]:
        frequencies[symbol] += 256
    return [(symbol, count, offset) for symbol, count in enumerate(frequencies) for offset in range(count)]


def read_stream(reader, words, groups, slots, escape):
    """Yields a symbol and, for an escape, its word."""
    end = reader.at + 2 * words
    states = reader.take("I", 32)
    for _ in range(groups):
        symbols = []
        for lane, state in enumerate(states):
            symbol, frequency, offset = slots[state % 4096]
            state = frequency * (state // 4096) + offset
            states[lane] = state << 16 | reader.take("H")[0] if state < 1 << 15 else state
            symbols.append(symbol)
        yield from [(symbol, reader.take("H")[0] if symbol == escape else None) for symbol in symbols]
    assert reader.at == end and set(states) == {1 << 15}


def read_ans(chunk, rows, cols, width):
    reader = Reader(chunk, 16)
    plain, base, limb, shift, bits, window, flags, _ = reader.take("QHBBBBBB")
    row_map = reader.take("B", -(-rows // 128) * 16) if flags & 1 else [255] * rows
    live = [row for row in range(rows) if row_map[row // 8] >> row % 8 & 1]
    count = -(-len(live) * cols // 32) * 32
    per_stream = 65536 // width

    values = read_planes(reader, plain, -(-width // 2), count)
    directory = reader.take("H", -(-count // per_stream))
    row_terms = reader.take("H", len(live)) if flags & 2 else [0] * len(live)
    col_terms = reader.take("b", cols) if flags & 4 else [0] * cols
    slots = read_slots(reader, min(window + 2, 256))
    reader.at += reader.at % 2
    coded = []
    for words in directory:
        coded += read_stream(reader, words, min(per_stream, count - len(coded)) // 32, slots, window + 1)
    assert reader.at == len(chunk)

    tile = [[0] * cols for _ in range(rows)]
    for i in range(len(live) * cols):
        (row, col), (symbol, key) = divmod(i, cols), coded[i]
        if key is None:
            key = symbol and base + row_terms[row] + col_terms[col] + symbol - 1
        tile[live[row]][col] = values[i] | key % (1 << bits) << 16 * limb + shift
    return [b"".join(value.to_bytes(width, "little") for value in row) for row in tile]


def read_chunk(chunk, rows, cols, width):
    """The tile's rows, for any method but zstd."""
    stored, word = struct.unpack_from("<QQ", chunk)
    assert stored == checksum(chunk[8:])
    if word & 255 == 3:
        tile = read_ans(chunk, rows, cols, width)
    else:
        data = {0: chunk[16:], 1: chunk[16:] * (rows * cols)}[word & 255]
        tile = [data[row * cols * width : (row + 1) * cols * width] for row in range(rows)]
    assert checksum(*tile) >> 8 == word >> 8
    return tile


def read_blob(blob, check_chunks=True):
    """The dtype's number, the shape, (cols, tile_rows, tile_cols) and the chunks."""
    reader = Reader(blob)
    magic, version, dtype, dimensions, header, *tiling = reader.take("4sBBHQQII")
    assert magic == b"TDMZ"
    shape = reader.take("q", dimensions)
    chunks, at = [], header
    while reader.at < header - 8:
        size, stored = reader.take("IQ")
        chunks.append(blob[at : at + size])
        assert not check_chunks or stored == checksum(chunks[-1][8:])
        at += size
    assert reader.take("Q") == [checksum(blob[: header - 8])] and at == len(blob)
    assert version == (2 if any(chunk[8] == 4 for chunk in chunks) else 1)
    return dtype, shape, tuple(tiling), chunks
