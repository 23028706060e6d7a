import { escapeName, type OpenSettings } from "../../../driver.ts";
import { infoField, objectionTo } from "../client/errors.ts";
import { type Argument, Link, type Script, script } from "../client/link.ts";
import type { ResolvedOptions } from "../options.ts";

/**
 * A script on a namespace's keys. `tick` gives positions, revisions and ids: microseconds, plus a lead. Lua's own
 * conversion would round them, so `whole` writes them. All but an append run on a full server, or it could not drain.
 */
export function namespaceScript(body: string, flags = "allow-oom"): Script {
  return script(`#!lua flags=${flags}
local call, prefix, time = redis.call, KEYS[1]:sub(1, -5), redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local function whole(number) return string.format('%d', number) end
local function tick(count)
  local meta = call('HMGET', KEYS[1], 'last', 'lead')
  local first = math.max((meta[1] or 0) + 1, micros + (meta[2] or 0))
  call('HSET', KEYS[1], 'last', first + count - 1)
  return first
end
${body}`);
}

/**
 * A server with a new history may lack positions that readers have passed, and its clock may be behind. So positions
 * leap an hour past all that it or this client knows of.
 */
const GREET = namespaceScript(`
local meta = call('HMGET', KEYS[1], 'history', 'lead', 'last')
local lead, known = tonumber(meta[2] or 0), tonumber(ARGV[2])
if (meta[1] == ARGV[1] and lead >= known) or (not meta[3] and ARGV[3] == 'look') then return lead end
if meta[3] or known >= 0 then lead = math.max(lead, known, (meta[3] or 0) - micros) + 3600e6 end
call('HSET', KEYS[1], 'history', ARGV[1], 'lead', lead)
return lead`);

/** A namespace's keys, and the link to their server. They share a hash tag, so a script can use them all. */
export class Namespace {
  readonly link: Link;
  readonly prefix: string;
  readonly #meta: [string];

  constructor({ keyPrefix, targets, volatile }: ResolvedOptions, { namespace, mustExist, report }: OpenSettings) {
    this.prefix = `${keyPrefix}lanebus:{${escapeName(namespace)}}:`;
    this.#meta = [this.key("meta")];
    let lead = -1;
    this.link = new Link({
      key: this.key("meta"),
      targets,
      report,
      greet: async (commands, listener, info) => {
        const objection = objectionTo(info, volatile);
        if (objection && lead < 0) throw objection;
        // To stop a running bus after a failover would save no event.
        if (objection) report(objection);
        const args = [infoField(info, "master_replid") ?? "", lead, mustExist ? "look" : "create"];
        lead = Number(await commands.eval(GREET.text, 1, ...this.#meta, ...args));
        listener.on("smessage", (_, topics: string) => this.link.notify(topics.split(" ")));
        await listener.ssubscribe(this.key("news"));
      },
    });
  }

  key(name: string): string {
    return this.prefix + name;
  }

  run<Reply>(script: Script, args: readonly Argument[] = []): Promise<Reply> {
    return this.link.run(script, this.#meta, args);
  }

  /** The records go last, so that it can be run again. */
  async delete(): Promise<void> {
    const [pattern, last] = [`${this.prefix.replace(/[\\*?[\]]/g, "\\$&")}*`, [this.key("records"), ...this.#meta]];
    for (let cursor = ""; cursor !== "0"; ) {
      const [next, found] = await this.link.call<[Buffer, Buffer[]]>("scan", [
        cursor || 0,
        "MATCH",
        pattern,
        "COUNT",
        1000,
      ]);
      const keys = found.filter((key) => !last.includes(String(key)));
      if (keys.length > 0) await this.link.call("unlink", keys);
      cursor = String(next);
    }
    await this.link.call("unlink", last);
  }
}
