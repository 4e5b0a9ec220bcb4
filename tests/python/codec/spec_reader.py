"""A plain reader, written from docs/format.md and format-differences.md alone, without the core."""

import struct
from itertools import accumulate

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


def read_difference_table(reader, coarseness):
    first, count = reader.take("BB")
    codes = dict(enumerate(reader.take("B", count), first)) | {124: 1, 125: 1}
    units = {symbol: c if c < 64 else 32 + c % 32 << c // 32 - 1 for symbol, c in codes.items() if c != 255}
    (rest,) = codes.keys() - units.keys()
    units[rest] = (4096 >> coarseness) - sum(units.values())
    frequencies = sorted((symbol, count << coarseness) for symbol, count in units.items())
    return [(symbol, count, offset) for symbol, count in frequencies for offset in range(count)]


def read_series(reader, base, size):
    """The words of `size` bytes that follow from those of `base`."""
    modulus, per_lane, lanes = 1 << 8 * size, 4 // size, 16 * size
    if len(base) <= 160:
        return [(old + reader.take(" BH I"[size])[0]) % modulus for old in base]
    coded_words, raw_words, lowest, shift, bits, contexts, coarseness, paired, _ = reader.take("IIHBBBBBB")
    tables = [read_difference_table(reader, coarseness) for _ in range(contexts)]
    # Each lane's bits, the lowest first.
    queues = [f"{spare:b}"[:0:-1] for spare in reader.take("I", lanes)]
    raw, coded, states = reader.take("I", raw_words), reader.take("H", coded_words), reader.take("I", 64)

    words = base + [0] * (-len(base) % 64)
    for first in range(0, len(words), 64):
        symbols = {}
        for turn, state in enumerate(states):
            i = turn % lanes * per_lane + turn // lanes
            exponent = 0 if paired and i % 2 == 0 else (words[first + i] >> shift) % (1 << bits)
            symbols[i], frequency, offset = tables[min(max(exponent - lowest, 0), contexts - 1)][state % 4096]
            state = frequency * (state // 4096) + offset
            states[turn] = state << 16 | coded.pop(0) if state < 1 << 15 else state
        for i, symbol in sorted(symbols.items()):
            count = 8 * size - 1 if symbol >= 124 else max(symbol // 4 - 1, 0)
            top = 0 if symbol >= 124 else symbol // 2 - 2 * count
            queue = queues[i // per_lane]
            queue += f"{raw.pop():032b}"[::-1] if len(queue) < count else ""
            low, queues[i // per_lane] = int("0" + queue[:count][::-1], 2), queue[count:]
            words[first + i] += ((-1 - top if symbol % 2 else top) << count) + low
    assert not raw and not coded and not any(queues) and set(states) == {1 << 15}
    return [word % modulus for word in words[: len(base)]]


def read_difference(chunk, base, width):
    size = min(width, 4)
    words = [int.from_bytes(base[at : at + size], "little") for at in range(0, len(base), size)]
    reader = Reader(chunk, 16)
    (changed,) = reader.take("I")
    positions = range(len(words))
    if changed != 0xFFFFFFFF:
        gaps = read_series(reader, [0] * changed, 4)
        positions = [skipped + i for i, skipped in enumerate(accumulate(gaps))]
    for position, word in zip(
        positions, read_series(reader, [words[p] for p in positions], size), strict=True
    ):
        words[position] = word
    assert reader.at == len(chunk)
    return b"".join(word.to_bytes(size, "little") for word in words)


def read_chunk(chunk, rows, cols, width, base=None):
    """The tile's rows, for any method but zstd. `base` is the bytes of the base's rows."""
    stored, word = struct.unpack_from("<QQ", chunk)
    assert stored == checksum(chunk[8:])
    if word & 255 == 3:
        tile = read_ans(chunk, rows, cols, width)
    else:
        data = {
            0: lambda: chunk[16:],
            1: lambda: chunk[16:] * (rows * cols),
            4: lambda: read_difference(chunk, base, width),
        }[word & 255]()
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
