/* A Barracuda loader. Its bugs:
 * 0 a layer's name is copied into char[256]      1 a layer's datasets are listed in an array of 32
 * 2 a list is allocated before its count is checked      3 a dataset's offset is not checked
 * 4 a layer's type indexes a table
 */
#include "loader.h"

typedef struct { int64_t offset, length, values, item_size; } Dataset;

static int32_t int32(void) { return (int32_t)number(4); }

static int32_t count(void) {
    int32_t value = int32();
    if (value < 0 || (size_t)value > size - at) refuse("a bad count");
    return value;
}

/* The length counts UTF-16 units. A byte that starts no whole character is one unit. */
static size_t string(void) {
    int32_t units = count();
    size_t start = at;
    while (units > 0) {
        uint8_t lead = *take(1);
        size_t more = lead > 0xF4 ? 0 : lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : lead >= 0xC2 ? 1 : 0;
        for (size_t index = 0; index < more; index++)
            if (at + index >= size || data[at + index] >> 6 != 2) more = 0;
        at += more;
        units -= more == 3 ? 2 : 1;
    }
    if (units) refuse("a string ends inside a character");
    return at - start;
}

static void strings(int each) {
    for (int64_t left = (int64_t)count() * each; left; left--) string();
}

static void integers(void) {
    int32_t length = BUG(2) ? int32() : count();
    int32_t *values = allocate(length, 4);
    memcpy(values, take(4 * (uint64_t)length), 4 * (size_t)length);
}

static int64_t shape(void) {
    int32_t rank = count();
    if (rank > 64) refuse("too many dimensions");
    int64_t values = 1;
    while (rank--) {
        int32_t dimension = int32();
        if (dimension > 1) values = values >> 31 ? values : values * dimension;
    }
    return values;
}

static void layer_name(void) {
    char name[256];
    size_t length = string();
    memcpy(name, data + at - length, BUG(0) || length < sizeof name ? length : sizeof name);
    sink = length ? name[0] : 0;
}

static void layer_type(void) {
    static uint8_t uses[256];
    uint32_t type = int32();
    if (BUG(4) || type < 256) sink = ++uses[type];
}

static Dataset *datasets;
static size_t dataset_count;

static void layer(void) {
    Dataset *own[32];
    layer_name();
    layer_type();
    int32();
    for (int list = 0; list < 5; list++) integers();
    take(12);
    integers();
    strings(1);
    for (int32_t index = 0, length = count(); index < length; index++) {
        string();
        Dataset dataset = {.values = shape()};
        dataset.offset = number(8), dataset.item_size = int32(), dataset.length = int32();
        if (dataset.length < 0) refuse("a negative length");
        datasets[dataset_count++] = dataset;
        if (BUG(1) || index < 32) own[index] = &datasets[dataset_count - 1], sink = own[index]->length;
    }
}

static void weights(int unit) {
    int64_t total = 0;
    for (size_t index = 0; index < dataset_count; index++) total += datasets[index].length;
    const uint8_t *block = take(total * unit);
    for (Dataset *dataset = datasets; dataset < datasets + dataset_count; dataset++) {
        int64_t bytes = (dataset->values >> 31 ? 1LL << 40 : dataset->values) * (dataset->item_size == 2 ? 2 : unit);
        if (dataset->length != (bytes + unit - 1) / unit) refuse("a length that is not the shape's");
        if (!BUG(3) && (dataset->offset < 0 || dataset->offset > total - dataset->length)) refuse("a bad offset");
        use(block + (uint64_t)dataset->offset * unit, bytes);
    }
}

static void load(void) {
    int64_t magic = number(8), version = magic % 255;
    if (version < 16 || version > 20) refuse("an unknown version");
    datasets = allocate(size / 24, sizeof(Dataset)), dataset_count = 0;
    for (int32_t left = count(); left; left--) string(), shape();
    strings(1);
    for (int32_t left = count(); left; left--) shape(), string(), string();
    for (int32_t left = count(); left; left--) layer();
    uint32_t half = version >= 20 ? int32() : 0;
    if (half > 1) refuse("an unknown type of weights");
    if (version >= 19) take(16 - at % 16);
    weights(half ? 2 : 4);
    if (at < size) {
        string(), string(), string(), strings(2);
        if (version >= 18) strings(2);
    }
    if (at < size) refuse("surplus bytes");
}
