/* Makes what rfx does independent of how fast its two ends run, which under valgrind is slowly.
 * A program that links this replaces libc's clock_gettime and ppoll, for librfx.so too. */
#pragma once

/* From now on, the monotonic clock moves only in `step`. */
void stop_clock(void);
void restart_clock(void);

/* Waits for the other side's step, and moves the clock on by about as long as a frame takes on
 * a veth pair. Returns the other side's `news`. */
int step(int news);

/* Until they are released, other threads do not return from ppoll, where rfx's own threads sleep
 * and hold no lock. So the program's calls do all of the work. */
void park_other_threads(void);
void release_other_threads(void);
