/* A loader of single GGUF files with float32 and float16 tensors. Its bugs:
 * 0 a key is copied into char[128]      1 tensors are listed in an array of 64
 * 2 a value's type indexes a table      3 a tensor's offset is not checked
 * 4 the keys are allocated before their count is checked
 */
#include "loader.h"

enum { UINT32 = 4, STRING = 8, ARRAY = 9, TYPES = 13 };
typedef struct { const uint8_t *text; uint64_t length; } String;
typedef struct { String name; uint64_t bytes, offset; } Tensor;

static String string(void) {
    uint64_t length = number(8);
    return (String){take(length), length};
}

static int same(String a, String b) { return a.length == b.length && !memcmp(a.text, b.text, a.length); }

static int is_alignment(String key) {
    char name[128];
    if (!BUG(0) && key.length >= sizeof name) return 0;
    memcpy(name, key.text, key.length + 1 - (key.text + key.length == data + size));
    return key.length == 17 && !memcmp(name, "general.alignment", 17);
}

static int width_of(uint32_t type) {
    static const uint8_t widths[TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (!BUG(2) && type >= TYPES) refuse("an unknown type of value");
    return widths[type];
}

static void value(uint32_t type) {
    uint64_t count = 1;
    if (type == ARRAY) type = number(4), count = number(8);
    if (type == ARRAY || count > 1 << 30) refuse("a nested or huge array");
    if (type != STRING) take(count * width_of(type));
    else while (count--) string();
}

static uint32_t keys(uint64_t count) {
    uint32_t alignment = 32;
    if (!BUG(4) && count > size - at) refuse("too many keys");
    String *names = allocate(count, sizeof(String));
    for (uint64_t index = 0; index < count; index++) {
        names[index] = string();
        for (uint64_t earlier = 0; earlier < index; earlier++)
            if (same(names[earlier], names[index])) refuse("a repeated key");
        uint32_t type = number(4);
        if (!is_alignment(names[index])) value(type);
        else if (type != UINT32 || !(alignment = number(4)) || alignment & (alignment - 1)) refuse("a bad alignment");
    }
    return alignment;
}

static Tensor tensor(void) {
    Tensor tensor = {string(), 1, 0};
    uint32_t rank = number(4);
    if (rank > 4) refuse("too many dimensions");
    while (rank--) {
        uint64_t dimension = number(8);
        if (dimension > size || (tensor.bytes *= dimension) > size) refuse("a tensor larger than the file");
    }
    uint32_t type = number(4);
    if (type > 1) refuse("an unsupported type of tensor");
    tensor.bytes *= type ? 2 : 4;
    tensor.offset = number(8);
    return tensor;
}

static void load(void) {
    if (memcmp(take(4), "GGUF", 4)) refuse("no GGUF file");
    uint32_t version = number(4);
    if (version != 2 && version != 3) refuse("an unknown version");
    uint64_t count = number(8), alignment = keys(number(8)), expected = 0;
    if (count > size - at) refuse("too many tensors");
    Tensor few[64], *tensors = BUG(1) || count <= 64 ? few : allocate(count, sizeof(Tensor));
    for (uint64_t index = 0; index < count; index++) {
        Tensor next = tensor();
        for (uint64_t earlier = 0; earlier < index; earlier++)
            if (same(tensors[earlier].name, next.name)) refuse("a repeated name");
        tensors[index] = next;
    }
    uint64_t padding = -at % alignment, start = at + padding;
    for (Tensor *next = tensors; next < tensors + count; next++) {
        if (!BUG(3) && next->offset != expected) refuse("a bad offset");
        if (start + expected + next->bytes > size) refuse("the file ends");
        use(data + (start + next->offset), next->bytes);
        at = start + expected + next->bytes;
        expected += next->bytes + -next->bytes % alignment;
    }
    if (at < size && size != start + expected) refuse("surplus bytes");
}
