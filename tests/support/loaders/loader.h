/* What the three loaders share. Each is correct but for its planted bugs, which -DBUGS=<mask> turns on.
 *
 *     loader FILE [OUT]     exits with 0 if it loads FILE, and writes the tensors' bytes to OUT
 *
 * With -DLIBFUZZER it is a target for libFuzzer instead.
 */
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef BUGS
#define BUGS 0
#endif
#define BUG(number) (BUGS >> (number) & 1)

static const uint8_t *data;
static size_t size, at;
static FILE *out;
static jmp_buf on_refusal;
static volatile uint8_t sink;

static void load(void);

static void refuse(const char *why) {
#ifndef LIBFUZZER
    fprintf(stderr, "%s at byte %zu\n", why, at);
#endif
    longjmp(on_refusal, 1);
}

static const uint8_t *take(uint64_t count) {
    if (count > size - at) refuse("the file ends");
    at += count;
    return data + at - count;
}

static uint64_t number(int width) {
    uint64_t value = 0;
    memcpy(&value, take(width), width);
    return value;
}

/* Blocks are chained, so that a refusal frees them all. */
static void **blocks;

static void *allocate(uint64_t count, size_t each) {
    uint64_t bytes = count > UINT64_MAX / 2 / each ? UINT64_MAX / 2 : count * each;
    void **block = malloc(sizeof(void *) + bytes);
    *block = blocks;
    blocks = block;
    return block + 1;
}

static void use(const uint8_t *values, size_t count) {
    if (out) fwrite(values, 1, count, out);
    for (size_t index = 0; index < count; index++) sink = values[index];
}

static int run(const uint8_t *bytes, size_t count) {
    data = bytes, size = count, at = 0;
    int refused = setjmp(on_refusal);
    if (!refused) load();
    while (blocks) {
        void **next = *blocks;
        free(blocks);
        blocks = next;
    }
    return refused;
}

#ifdef LIBFUZZER
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    run(bytes, count);
    return 0;
}
#else
int main(int argc, char **argv) {
    FILE *file = fopen(argv[1], "rb");
    if (!file) return 2;
    fseek(file, 0, SEEK_END);
    size_t count = ftell(file);
    rewind(file);
    uint8_t *bytes = malloc(count);
    count = fread(bytes, 1, count, file);
    fclose(file);
    out = argc > 2 ? fopen(argv[2], "wb") : NULL;
    int refused = run(bytes, count);
    if (out) fclose(out);
    free(bytes);
    return refused ? -1 : 0;
}
#endif
