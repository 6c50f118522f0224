/* A loader of single safetensors files. Its bugs:
 * 0 a tensor's name is copied into char[256]      1 a shape is read into an array of 8
 * 2 tensors are listed in an array of 128         3 the header's length is not checked
 * 4 the tensors are not checked to end within the file
 */
#include "loader.h"

typedef struct { const uint8_t *text; size_t length; } String;
typedef struct { uint64_t begin, end; } Range;

static size_t header_end;

static uint8_t peek(void) {
    while (at < header_end && data[at] && strchr(" \t\r\n", data[at])) at++;
    return at < header_end ? data[at] : 0;
}

static int accept(char mark) { return peek() == mark && ++at; }

static void expect(char mark) {
    if (!accept(mark)) refuse("bad JSON");
}

static int more(char close, int index) {
    if (accept(close)) return 0;
    if (index) expect(',');
    return 1;
}

static String string(void) {
    expect('"');
    size_t start = at;
    for (int pending = 0; at >= header_end || data[at] != '"' || pending; at++) {
        if (at >= header_end) refuse("bad JSON");
        uint8_t byte = data[at];
        if (byte < 32 || byte > 0xF4 || (byte >> 6 == 2) != (pending > 0)) refuse("bad UTF-8");
        pending = pending ? pending - 1 : byte >= 0xF0 ? 3 : byte >= 0xE0 ? 2 : byte >= 0xC0;
        if (byte == '\\' && (++at >= header_end || !strchr("\"\\/bfnrtu", data[at]))) refuse("a bad escape");
    }
    return (String){data + start, at++ - start};
}

static int is(String string, const char *text) {
    return string.length == strlen(text) && !memcmp(string.text, text, string.length);
}

static uint64_t natural(void) {
    uint64_t value = 0;
    if (peek() < '0' || peek() > '9') refuse("no number");
    for (; at < header_end && data[at] >= '0' && data[at] <= '9'; at++) {
        if (value >> 56) refuse("a huge number");
        value = value * 10 + data[at] - '0';
    }
    return value;
}

static uint64_t bits_of(String dtype) {
    static const struct { const char *name; int bits; } dtypes[] = {
        {"F64", 64}, {"F32", 32}, {"F16", 16}, {"BF16", 16}, {"I64", 64}, {"I32", 32}, {"I8", 8}, {"U8", 8}};
    for (int index = 0; index < 8; index++)
        if (is(dtype, dtypes[index].name)) return dtypes[index].bits;
    refuse("an unsupported dtype");
    return 0;
}

static uint64_t shape(void) {
    uint64_t few[8], many[64], *dimensions = BUG(1) ? few : many, values = 1, empty = 0;
    expect('[');
    for (int rank = 0; more(']', rank); rank++) {
        if (rank == 64) refuse("too many dimensions");
        dimensions[rank] = natural();
        if (!dimensions[rank]) empty = 1;
        else if (dimensions[rank] > (1ULL << 56) / values) refuse("a shape that overflows");
        else values *= dimensions[rank];
    }
    return empty ? 0 : values;
}

static Range entry(void) {
    uint64_t bits = 0, values = 0;
    Range range = {1, 0};
    expect('{');
    for (int index = 0; more('}', index); index++) {
        String key = string();
        expect(':');
        if (is(key, "dtype")) bits = bits_of(string());
        else if (is(key, "shape")) values = shape();
        else if (!is(key, "data_offsets")) refuse("an unknown key");
        else expect('['), range.begin = natural(), expect(','), range.end = natural(), expect(']');
    }
    if (!bits || range.end < range.begin || range.end - range.begin != values * bits / 8) refuse("a bad entry");
    return range;
}

static void metadata(void) {
    if (peek() == 'n' && header_end - at >= 4 && !memcmp(take(4), "null", 4)) return;
    expect('{');
    for (int index = 0; more('}', index); index++) string(), expect(':'), string();
}

static void note_name(String key) {
    char name[256];
    memcpy(name, key.text, BUG(0) || key.length < sizeof name ? key.length : sizeof name);
    sink = key.length ? name[0] : 0;
}

static void check_start(uint64_t length) {
    if (!BUG(3) && length > size - at) refuse("the header is cut");
    header_end = at + length;
    if (length < 2 || data[header_end - 1] == 0) refuse("no header");
}

static int by_place(const void *a, const void *b) {
    const Range *first = a, *second = b;
    if (first->begin != second->begin) return first->begin < second->begin ? -1 : 1;
    return (first->end > second->end) - (first->end < second->end);
}

static void load(void) {
    check_start(number(8));
    Range few[128], *ranges = BUG(2) ? few : allocate(size / 8, sizeof(Range));
    size_t count = 0;
    expect('{');
    for (int index = 0; more('}', index); index++) {
        String key = string();
        expect(':');
        if (is(key, "__metadata__")) metadata();
        else note_name(key), ranges[count++] = entry();
    }
    if (peek() || at < header_end) refuse("bytes after the JSON");
    qsort(ranges, count, sizeof(Range), by_place);
    uint64_t end = 0;
    for (Range *range = ranges; range < ranges + count; end = range++->end) {
        if (range->begin != end) refuse("a gap or an overlap");
        if (!BUG(4) && range->end > size - at) refuse("the file ends");
        use(data + at + range->begin, range->end - range->begin);
    }
    if (end < size - at) refuse("surplus bytes");
}
