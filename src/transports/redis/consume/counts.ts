import type { Entry, EntryFilter } from "../../../driver.ts";
import { script } from "../client/link.ts";
import type { Stream } from "./entry.ts";
import { WALK } from "./log.ts";

/** For each type and address among some entries of a time or later: their number, and the first one's id and time. */
const TALLY = script(`#!lua flags=no-writes
${WALK}
local since, kinds, found = tonumber(ARGV[2]), {}, {}
local last, more = walk(ARGV[1], function(entry, fields)
  local type, to, time = fields[2], fields[10] or '', fields[14] ~= '' and fields[14] or fields[6]
  if ARGV[3] == 'true' then type, to, time = '', '', entry[1]:match('%d+') end
  if tonumber(time) < since then return false end
  local kind = to .. ' ' .. type
  if not kinds[kind] then
    kinds[kind] = { type, to, 0, entry[1], time }
    found[#found + 1] = kinds[kind]
  end
  kinds[kind][3] = kinds[kind][3] + 1
end, math.huge, math.huge)
return { found, last, more }`);

type Tally = [type: Buffer, to: Buffer, count: number, id: Buffer, time: Buffer];

/** For one `stats` call, in which groups that stand at the same place share the server's work. */
export class Counter {
  readonly #answers = new Map<string, Promise<[Tally[], Buffer, number]>>();

  async entries(stream: Stream, after: number, matches?: EntryFilter): Promise<number> {
    let total = 0;
    for await (const [, , count] of this.#tallies(stream, after, matches, 0)) total += count;
    return total;
  }

  async first(
    stream: Stream,
    after: number,
    matches?: EntryFilter,
    since = 0,
  ): Promise<Pick<Entry, "position" | "time"> | undefined> {
    for await (const [, , , id, time] of this.#tallies(stream, after, matches, since))
      return { position: stream.positionOf(String(id)), time: Number(time) };
    return undefined;
  }

  async positionAt(stream: Stream, time: number, head: number): Promise<number> {
    return ((await this.first(stream, 0, undefined, Math.floor(time)))?.position ?? head + 1) - 1;
  }

  async *#tallies(
    stream: Stream,
    after: number,
    matches: EntryFilter | undefined,
    since: number,
  ): AsyncGenerator<Tally> {
    for (let from: string | undefined = stream.idOf(after); from; ) {
      const args: string[] = [from, String(since), String(stream.isExternal)];
      const name = `${stream.key} ${args}`;
      if (!this.#answers.has(name)) this.#answers.set(name, stream.link.run(TALLY, [stream.key], args));
      const [tallies, last, more] = (await this.#answers.get(name)) as [Tally[], Buffer, number];
      yield* tallies.filter(([type, to]) => matches?.(String(type), String(to) || undefined) ?? true);
      from = more ? String(last) : undefined;
    }
  }
}
