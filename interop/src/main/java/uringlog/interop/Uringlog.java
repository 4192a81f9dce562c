package uringlog.interop;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** The uringlog command, on one store. */
record Uringlog(Path binary, Path dir, Path config) {
    record Outcome(int status, String out, String err) {}

    ProcessBuilder command(String name, String... arguments) {
        var line = new ArrayList<>(List.of(binary.toString(), name, dir.toString(), "--config", config.toString()));
        line.addAll(List.of(arguments));
        return new ProcessBuilder(line);
    }

    Outcome attempt(String name, String... arguments) throws IOException, InterruptedException {
        Path err = dir.resolveSibling("stderr");
        Process process = command(name, arguments).redirectError(err.toFile()).start();
        process.getOutputStream().close();
        String out = new String(process.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
        return new Outcome(process.waitFor(), out, Files.readString(err));
    }

    String run(String name, String... arguments) throws IOException, InterruptedException {
        Outcome outcome = attempt(name, arguments);
        if (outcome.status != 0) {
            throw new AssertionError("uringlog " + name + " ended with " + outcome.status + ": " + outcome.err);
        }
        return outcome.out;
    }

    List<JsonObject> json(String name, String... arguments) throws IOException, InterruptedException {
        return run(name, arguments).lines().map(line -> JsonParser.parseString(line).getAsJsonObject()).toList();
    }

    /** Starts {@code put}, and returns it, still running, once every line has been acknowledged. */
    Process put(String lines, String... flags) throws IOException {
        ProcessBuilder command = command("put", "--format", "jsonl");
        command.command().addAll(List.of(flags));
        Process process = command.start();
        send(process, lines);
        return process;
    }

    /** Gives lines to a running {@code put}, and waits until each has been acknowledged. */
    static void send(Process process, String lines) throws IOException {
        var receipts = process.inputReader();
        for (String line : lines.lines().toList()) {
            process.getOutputStream().write((line + "\n").getBytes(StandardCharsets.UTF_8));
            process.getOutputStream().flush();
            if (receipts.readLine() == null) {
                throw new AssertionError(new String(process.getErrorStream().readAllBytes(), StandardCharsets.UTF_8));
            }
        }
    }
}
