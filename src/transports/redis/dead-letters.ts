import { type DeadLetterTable, escapeName, lastNumber } from "../../driver.ts";
import type { StreamEntry } from "./consume/entry.ts";
import { readPage } from "./consume/log.ts";
import { type Namespace, namespaceScript } from "./storage/namespace.ts";

const ADD = namespaceScript(`call('XADD', ARGV[1], whole(tick(1)) .. '-0', 'note', ARGV[2], 'body', ARGV[3])`);
const SNAPSHOT = namespaceScript(`return { call('XLEN', ARGV[1]), call('HGET', KEYS[1], 'last') or '0' }`, "no-writes");
const REMOVE = namespaceScript(`
local count = call('XDEL', unpack(ARGV))
if call('XLEN', ARGV[1]) == 0 then call('DEL', ARGV[1]) end
return count`);

const isId = (text: string): boolean => /^[1-9]\d{0,15}$/.test(text);

/** A stream for each group. */
export function deadLetters(namespace: Namespace, group: string): DeadLetterTable {
  const key = namespace.key(`dead:${escapeName(group)}`);
  const snapshot: DeadLetterTable["snapshot"] = async () => {
    const [count, last] = await namespace.run<[number, Buffer]>(SNAPSHOT, [key]);
    return { count, asOf: String(last) };
  };
  async function* entries(
    after: number,
    ids: readonly string[] | undefined,
    events: number,
  ): AsyncGenerator<StreamEntry> {
    for (const id of [...new Set(ids)].filter(isId).sort((a, b) => Number(a) - Number(b)))
      if (Number(id) > after) yield* await namespace.link.call<StreamEntry[]>("xrange", [key, id, id]);
    for (let [from, hasMore] = [`${after}-0`, !ids]; hasMore; ) {
      const page = await readPage(namespace.link, key, from, { events, bytes: Infinity });
      [from, hasMore] = [page.last, page.hasMore];
      yield* page.entries;
    }
  }
  return {
    snapshot,
    add: (body, note) => namespace.run(ADD, [key, note, Buffer.from(body)]),
    remove: (letters) => namespace.run(REMOVE, [key, ...letters.map(({ id }) => id)]),
    async *scan({ ids, after = "0", asOf }, wanted = 256) {
      const last = Number(lastNumber(asOf ?? (await snapshot()).asOf));
      if (after !== "0" && !isId(after)) return;
      for await (const [streamId, [, note, , body = ""]] of entries(Number(after), ids, Math.min(wanted, 256))) {
        const id = Number.parseInt(String(streamId), 10);
        if (id > last) return;
        yield { id: String(id), note: String(note), body };
      }
    },
  };
}
