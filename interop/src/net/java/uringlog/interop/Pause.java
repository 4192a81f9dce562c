package uringlog.interop;

import java.util.HashMap;
import java.util.Map;

/** The longest time between two events of the same stream. */
final class Pause {
    private final Map<Integer, Long> last = new HashMap<>();
    private long longest;

    synchronized void note(int stream) {
        long now = System.nanoTime();
        Long before = last.put(stream, now);
        longest = before == null ? longest : Math.max(longest, now - before);
    }

    /** In seconds, since the last call. */
    synchronized double take() {
        double seconds = longest / 1e9;
        longest = 0;
        return seconds;
    }
}
