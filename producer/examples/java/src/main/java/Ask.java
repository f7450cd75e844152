import com.google.gson.Gson;
import java.net.URI;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import redis.clients.jedis.JedisPooled;
import redis.clients.jedis.StreamEntryID;
import redis.clients.jedis.exceptions.JedisConnectionException;
import redis.clients.jedis.params.SetParams;
import redis.clients.jedis.params.XReadParams;
import redis.clients.jedis.resps.StreamEntry;

public class Ask {
    static class Event {
        String type, part, text, message;
    }

    static volatile boolean ended;

    public static void main(String[] words) throws InterruptedException {
        var settings = System.getenv();
        var redis = new JedisPooled(URI.create(settings.getOrDefault("INFERQ_REDIS", "redis://localhost:6379")));
        String prefix = "inferq:{" + settings.getOrDefault("INFERQ_QUEUE", "default") + "}:";
        String id = UUID.randomUUID().toString();
        var gson = new Gson();

        var messages = List.of(Map.of("role", "user", "content", String.join(" ", words)));
        String request = gson.toJson(Map.of("id", id, "messages", messages));
        redis.xadd(prefix + "requests", StreamEntryID.NEW_ENTRY, Map.of("json", request));
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            if (!ended) redis.set(prefix + "cancel:" + id, "1", SetParams.setParams().ex(86400));
        }));

        var position = new StreamEntryID(0, 0);
        while (true) {
            for (StreamEntry entry : read(redis, prefix + "events:" + id, position)) {
                position = entry.getID();
                Event event = gson.fromJson(entry.getFields().get("json"), Event.class);
                ended = event.type.equals("done") || event.type.equals("error");
                if (event.type.equals("token") && event.part.equals("content")) System.out.print(event.text);
                if (event.type.equals("done")) System.out.println();
                if (event.type.equals("error")) System.err.println(event.message);
                if (ended) System.exit(event.type.equals("done") ? 0 : 1);
            }
        }
    }

    /** After a failure, the next read goes on from the same event. */
    static List<StreamEntry> read(JedisPooled redis, String key, StreamEntryID after) throws InterruptedException {
        try {
            var reply = redis.xread(XReadParams.xReadParams().block(1000), Map.of(key, after));
            return reply == null ? List.of() : reply.get(0).getValue();
        } catch (JedisConnectionException failure) {
            Thread.sleep(500);
            return List.of();
        }
    }
}
