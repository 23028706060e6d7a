/** Copies a server's keys to a list of commands, and back. */
import type { RedisServer } from "../support/redis-server.ts";

type Command = (string | number)[];
type Pending = [id: string, consumer: string, idle: number, count: number];

const pairsOf = (list: string[]) => list.flatMap((name, index) => (index % 2 ? [] : [[name, list[index + 1]]]));

async function dumpStream(server: RedisServer, key: string) {
  const entries = await server.call<[string, string[]][]>("XRANGE", key, "-", "+");
  const commands = entries.map(([id, fields]): Command => ["XADD", key, id, ...fields]);
  for (const info of await server.call<string[][]>("XINFO", "GROUPS", key)) {
    const { name, "last-delivered-id": last } = Object.fromEntries(pairsOf(info));
    commands.push(["XGROUP", "CREATE", key, name, last, "MKSTREAM"]);
    for (const [id, consumer, idle, count] of await server.call<Pending[]>("XPENDING", key, name, "-", "+", 1000))
      commands.push(["XCLAIM", key, name, consumer, 0, id, "IDLE", idle, "RETRYCOUNT", count, "FORCE"]);
  }
  return commands;
}

/** Members of sorted sets are in hexadecimal, since a delayed event is not text. */
const HEX =
  "return { (redis.call('ZRANGE', KEYS[1], ARGV[1], ARGV[1])[1]:gsub('.', function(c) return ('%02x'):format(c:byte()) end)) }";

export async function dumpRedis(server: RedisServer) {
  const commands: Command[] = [];
  for (const key of (await server.call<string[]>("KEYS", "*")).sort()) {
    const type = await server.call("TYPE", key);
    if (type === "stream") commands.push(...(await dumpStream(server, key)));
    else if (type === "hash")
      for (const pair of pairsOf(await server.call<string[]>("HGETALL", key))) commands.push(["HSET", key, ...pair]);
    else
      for (const [rank, [, score]] of pairsOf(
        await server.call<string[]>("ZRANGE", key, 0, -1, "WITHSCORES"),
      ).entries())
        commands.push(["ZADD", key, score, ...(await server.call<string[]>("EVAL", HEX, 1, key, rank))]);
  }
  return `[\n${commands.map((command) => JSON.stringify(command)).join(",\n")}\n]\n`;
}

/** Every delayed event is due at once, whatever this machine's date. */
export async function restoreRedis(server: RedisServer, commands: Command[]) {
  for (const [name, key, ...args] of commands) {
    const rest = name === "ZADD" ? [Math.min(Number(args[0]), 1), Buffer.from(String(args[1]), "hex")] : args;
    await server.call(String(name), key, ...rest);
  }
}
