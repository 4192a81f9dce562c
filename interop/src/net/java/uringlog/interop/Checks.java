package uringlog.interop;

/** Runs named checks, and reports them. */
final class Checks {
    interface Action {
        void run() throws Exception;
    }

    interface Scenario {
        void run(Clients clients) throws Exception;
    }

    private static boolean failed;

    private Checks() {}

    /** Runs a program, and then ends the JVM and the servers that it started. */
    static void main(Action program) {
        try {
            program.run();
        } catch (Throwable failure) {
            failed = true;
            failure.printStackTrace();
        }
        ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
        Runtime.getRuntime().halt(failed ? 1 : 0);
    }

    /** A check with clients of its own, whose failure ends the program. */
    static void run(Server server, String name, Scenario scenario) throws Exception {
        step(name, () -> with(server, scenario));
    }

    static void with(Server server, Scenario scenario) throws Exception {
        try (var clients = new Clients(server.address())) {
            scenario.run(clients);
        }
    }

    static void step(String name, Action action) throws Exception {
        long start = System.nanoTime();
        action.run();
        System.out.printf("  ok  %s (%.1f s)%n", name, (System.nanoTime() - start) / 1e9);
    }

    /** A check whose failure fails the program, but lets it go on. */
    static void attempt(String name, Action action) {
        try {
            step(name, action);
        } catch (Exception | AssertionError failure) {
            failed = true;
            System.out.println("  FAILED  " + name);
            failure.printStackTrace(System.out);
        }
    }
}
