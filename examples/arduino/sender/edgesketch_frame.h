/* Sends readings as edgesketch's binary frames. Plain C, with no heap and no library.
 * The layout is in docs/inputs.md. */
#ifndef EDGESKETCH_FRAME_H
#define EDGESKETCH_FRAME_H

#include <stdint.h>
#include <string.h>

#define ES_FORMAT 0xF9
/* Below 254 bytes, COBS never needs its 0xFF block code. */
#define ES_MAX_BYTES 250
#define ES_MAX_CHANNELS 15 /* the capacity of a MessagePack fixmap */
#define ES_MAX_NAME 31     /* the maximum length of a MessagePack fixstr */
#define ES_MAP_OFFSET 3
#define ES_CRC_BYTES 4

typedef struct {
    uint8_t bytes[ES_MAX_BYTES];
    uint8_t length;
} es_frame;

/* Starts a frame. Increment `sequence` from 0 at boot, so that the agent can count lost frames. */
static void es_begin(es_frame *frame, uint16_t sequence) {
    frame->bytes[0] = ES_FORMAT;
    frame->bytes[1] = (uint8_t)sequence;
    frame->bytes[2] = (uint8_t)(sequence >> 8);
    frame->bytes[ES_MAP_OFFSET] = 0x80; /* an empty map */
    frame->length = ES_MAP_OFFSET + 1;
}

/* Returns 0, and adds nothing, if the channel does not fit. NAN is a missing value. */
static int es_add(es_frame *frame, const char *name, float value) {
    size_t name_length = strlen(name);
    if (name_length > ES_MAX_NAME || (frame->bytes[ES_MAP_OFFSET] & 0x0F) == ES_MAX_CHANNELS ||
        frame->length + 1 + name_length + 1 + sizeof value + ES_CRC_BYTES > ES_MAX_BYTES)
        return 0;
    frame->bytes[ES_MAP_OFFSET]++;
    frame->bytes[frame->length++] = (uint8_t)(0xA0 | name_length);
    while (*name) frame->bytes[frame->length++] = (uint8_t)*name++;

    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    frame->bytes[frame->length++] = 0xCA; /* float 32, big-endian */
    for (int shift = 24; shift >= 0; shift -= 8) frame->bytes[frame->length++] = (uint8_t)(bits >> shift);
    return 1;
}

static uint32_t es_crc32(const uint8_t *bytes, uint8_t length) {
    uint32_t crc = 0xFFFFFFFFUL;
    while (length--) {
        crc ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320UL : 0);
    }
    return ~crc;
}

/* Passes the finished frame to `write_byte`, one byte at a time. */
static void es_send(es_frame *frame, void (*write_byte)(uint8_t)) {
    uint32_t crc = es_crc32(frame->bytes, frame->length);
    uint8_t end = frame->length;
    for (int shift = 0; shift < 32; shift += 8) frame->bytes[end++] = (uint8_t)(crc >> shift);

    /* COBS: each block of non-zero bytes is prefixed with its length plus one, and the zeros are omitted. */
    write_byte(0);
    for (int start = 0; start <= end;) {
        int stop = start;
        while (stop < end && frame->bytes[stop]) stop++;
        write_byte((uint8_t)(stop - start + 1));
        while (start < stop) write_byte(frame->bytes[start++]);
        start++;
    }
    write_byte(0);
}

#endif
