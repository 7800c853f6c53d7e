"""Says so each time that it gets the first real-time signal, until it gets the second."""
import signal

both = {signal.SIGRTMIN, signal.SIGRTMIN + 1}
signal.pthread_sigmask(signal.SIG_BLOCK, both)
print("ready", flush=True)
while signal.sigwait(both) == signal.SIGRTMIN:
    print("got", flush=True)
