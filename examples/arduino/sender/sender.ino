// Sends a motor's current and vibration ten times a second. On the gateway:
//   edgesketch sniff "serial:///dev/ttyACM0?baud=115200"
#include "edgesketch_frame.h"

static const float AMPS_PER_COUNT = 20.0f / 1024;
static const float MM_S_PER_COUNT = 8.0f / 1024;

static uint16_t sequence;

static void write_byte(uint8_t value) { Serial.write(value); }

void setup(void) { Serial.begin(115200); }

void loop(void) {
    es_frame frame;
    es_begin(&frame, sequence++);
    es_add(&frame, "current_a", analogRead(A0) * AMPS_PER_COUNT);
    es_add(&frame, "vibration_mm_s", analogRead(A1) * MM_S_PER_COUNT);
    es_send(&frame, write_byte);
    delay(100);
}
