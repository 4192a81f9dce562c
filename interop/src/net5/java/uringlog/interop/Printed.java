package uringlog.interop;

import static uringlog.interop.Clients.check;

import java.io.ByteArrayOutputStream;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.regex.Pattern;
import org.apache.commons.cli.DefaultParser;
import org.apache.commons.cli.Options;
import org.apache.rocketmq.common.MixAll;
import org.apache.rocketmq.srvutil.ServerUtil;
import org.apache.rocketmq.tools.command.SubCommand;

/** What an mqadmin command printed, with each run of spaces made one. */
record Printed(String command, List<String> lines) {
    /** Runs a command as mqadmin does. Some commands only print their failures, so a stack trace is one. */
    static Printed by(SubCommand command, String nameServer, String arguments) throws Exception {
        System.setProperty(MixAll.NAMESRV_ADDR_PROPERTY, nameServer);
        Options options = command.buildCommandlineOptions(ServerUtil.buildCommandlineOptions(new Options()));
        var line = new DefaultParser().parse(options, ("-n " + nameServer + " " + arguments).split(" "));
        var bytes = new ByteArrayOutputStream();
        PrintStream out = System.out;
        PrintStream err = System.err;
        try (var capture = new PrintStream(bytes, true, StandardCharsets.UTF_8)) {
            System.setOut(capture);
            System.setErr(capture);
            command.execute(line, options, null);
        } finally {
            System.setOut(out);
            System.setErr(err);
        }
        var printed = new Printed(command.commandName() + " " + arguments,
                bytes.toString(StandardCharsets.UTF_8).lines().map(it -> it.strip().replaceAll("\\s+", " ")).toList());
        return printed.lacks("at org\\.apache\\..*");
    }

    /** Checks that each pattern matches a whole line. */
    Printed has(String... patterns) {
        for (String pattern : patterns) {
            check(count(pattern) > 0, "no line is like `" + pattern + "` in " + this);
        }
        return this;
    }

    Printed lacks(String pattern) {
        return times(0, pattern);
    }

    Printed times(int times, String pattern) {
        check(count(pattern) == times, times + " lines should be like `" + pattern + "` in " + this);
        return this;
    }

    long count(String pattern) {
        return lines.stream().filter(it -> it.matches(pattern)).count();
    }

    /** The rest of the first line that starts with a label. */
    String after(String label) {
        has(Pattern.quote(label) + ".*");
        return lines.stream().filter(it -> it.startsWith(label)).findFirst().orElseThrow().substring(label.length()).strip();
    }

    @Override
    public String toString() {
        return "mqadmin " + command + "\n" + String.join("\n", lines);
    }
}
