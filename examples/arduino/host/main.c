/* Runs sender.ino on a PC, against a simulated motor, and writes its frames to standard output.
 *   gcc -o sender examples/arduino/host/main.c
 *   ./sender READING_COUNT [INDEX_OF_FIRST_BEARING_FAULT_READING] */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { A0, A1 };

static long reading_index, fault_start_index;

static int analogRead(int pin) {
    int is_running = reading_index / 100 % 2;
    int noise = rand() % 8 + rand() % 8 + rand() % 8;
    if (pin == A0) return (is_running ? 430 : 20) + noise;
    return (is_running ? 260 : 30) + (reading_index >= fault_start_index ? 400 : 0) + noise;
}

static void delay(long milliseconds) { (void)milliseconds; }
static void serial_begin(long baud) { (void)baud; }
static void serial_write(uint8_t value) { putchar(value); }

static const struct {
    void (*begin)(long);
    void (*write)(uint8_t);
} Serial = {serial_begin, serial_write};

#include "../sender/sender.ino"

int main(int argc, char **argv) {
    long reading_count = argc > 1 ? atol(argv[1]) : 1000;
    fault_start_index = argc > 2 ? atol(argv[2]) : reading_count;
    setup();
    for (reading_index = 0; reading_index < reading_count; reading_index++) loop();
    return 0;
}
