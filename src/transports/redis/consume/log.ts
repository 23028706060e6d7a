import { type FetchLimit, type Interest, type RouteLog, TopicWaiter } from "../../../driver.ts";
import { type Link, script } from "../client/link.ts";
import type { Stream, StreamEntry } from "./entry.ts";

/** About the most that one script gives, so that it is answered in time on a slow link too. */
export const MAX_READ_BYTES: number = 4 * 1024 * 1024;

/** A heartbeat waits behind one such walk for each partition of each group that is catching up. */
const MAX_WALK = 512;

/** Lua. The server cannot limit a read by bytes, so it reads in chunks, which grow while the entries seen would fit. */
export const WEIGH = `
local call, seen, largest = redis.call, 0, 1
local function sizeOf(fields)
  local size = 0
  for i = 2, #fields, 2 do size = size + #fields[i] end
  seen, largest = seen + 1, math.max(largest, size)
  return size
end
local function chunkFor(events, bytes) return math.max(1, math.min(seen + 2, 64, events, math.ceil(bytes / largest))) end`;

/**
 * Lua: visits entries until those that `takes` says yes to fill the limits, or others have waited long enough. Gives the
 * last id, and 1 for more.
 */
export const WALK = `${WEIGH}
local function walk(last, takes, events, bytes)
  local budget, skipped = ${MAX_READ_BYTES}, 0
  while seen < ${MAX_WALK} do
    local chunk = chunkFor(events + skipped, math.min(bytes, budget))
    local entries = call('XRANGE', KEYS[1], '(' .. last, '+', 'COUNT', chunk)
    for _, entry in ipairs(entries) do
      local size = sizeOf(entry[2])
      last, budget = entry[1], budget - size
      if takes(entry, entry[2]) then events, bytes = events - 1, bytes - size else skipped = skipped + 1 end
      if events <= 0 or bytes <= 0 or budget <= 0 then return last, 1 end
    end
    if #entries < chunk then return last, 0 end
  end
  return last, 1
end`;

const READ = script(`#!lua flags=no-writes
${WALK}
local group, heard, found = ARGV[4], {}, {}
local function hears(type, to)
  if to and to ~= '' then return to == group end
  for i = heard[type] == nil and 5 or math.huge, #ARGV do
    heard[type] = heard[type] or type == ARGV[i] or (ARGV[i]:sub(-1) == '*' and type:sub(1, #ARGV[i] - 1) == ARGV[i]:sub(1, -2))
  end
  return heard[type]
end
local last, more = walk(ARGV[1], function(entry, fields)
  if group and not hears(fields[2], fields[10]) then return false end
  found[#found + 1] = entry
  return true
end, tonumber(ARGV[2]), tonumber(ARGV[3]))
return { found, last, more }`);

interface Page {
  readonly entries: StreamEntry[];
  /** The id that the read got to, which may be of an entry that it left out. */
  readonly last: string;
  readonly hasMore: boolean;
}

export async function readPage(
  link: Link,
  key: string,
  after: string,
  limit: FetchLimit,
  interest?: Interest,
): Promise<Page> {
  const args = [
    after,
    limit.events,
    Math.min(limit.bytes, MAX_READ_BYTES),
    ...(interest ? [interest.group, ...interest.patterns] : []),
  ];
  const [entries, last, more] = await link.run<[StreamEntry[], Buffer, number]>(READ, [key], args);
  return { entries, last: String(last), hasMore: more === 1 };
}

export function streamLog({ link, key, topic, idOf, positionOf, entryOf }: Stream): RouteLog {
  return {
    async open(after, stop, interest) {
      // Only a reader that cannot be opened shows in health().
      await link.call("xlen", [key]);
      const waiter = new TopicWaiter(link, [topic], stop);
      const reader = {
        passed: after,
        close: async () => waiter.close(),
        async read(limit: FetchLimit) {
          while (await waiter.next()) {
            const { entries, last, hasMore } = await readPage(link, key, idOf(reader.passed), limit, interest);
            if (hasMore) waiter.wake();
            if (positionOf(last) === reader.passed) continue;
            reader.passed = positionOf(last);
            return entries.map(entryOf);
          }
          return [];
        },
      };
      return reader;
    },
    async fetch(positions) {
      const found = await Promise.all(
        positions.map(idOf).map((id) => link.call<StreamEntry[]>("xrange", [key, id, id])),
      );
      return found.flat().map(entryOf);
    },
  };
}
