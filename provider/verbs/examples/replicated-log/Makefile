# The sender needs only libibverbs and zlib. For the replica, RFX names a built source tree if rfx
# is not installed.
RFX ?= ../../../..
CFLAGS ?= -O2 -Wall -Wextra

all: sender replica

sender: sender.c link.c link.h record.h
	$(CC) $(CFLAGS) -o $@ $(filter %.c,$^) -libverbs -lz

replica: replica.c store.c link.c store.h link.h record.h
	$(CC) $(CFLAGS) -I$(RFX)/provider/verbs/include -o $@ $(filter %.c,$^) \
		-L$(RFX)/target/release -Wl,-rpath,$(abspath $(RFX)/target/release) -lrfx -libverbs -lz

clean:
	$(RM) sender replica

.PHONY: all clean
