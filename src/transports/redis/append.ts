import { hasCode, newToken, type Outgoing, routeOf, singleFlight, unavailable } from "../../driver.ts";
import type { Argument } from "./client/link.ts";
import { type Namespace, namespaceScript } from "./storage/namespace.ts";

/**
 * Lua: adds a list of events, each a route, type, body, to, note and due time, and tells the routes' readers. A script
 * that fails keeps its writes, and one fails at a key that is moving to another node, so this tries every key first.
 */
export const STORE = `
local function store(events, usesDelayed)
  local bytes, routes, news, now = 0, {}, {}, whole(micros / 1000)
  local keys = usesDelayed and { prefix .. 'delayed', prefix .. 'delayed-counts' } or {}
  for _, event in ipairs(events) do
    local route = event[1]
    if not routes[route] then
      routes[route] = prefix .. 'route:' .. route
      keys[#keys + 1], news[#news + 1] = routes[route], route
    end
    bytes = bytes + #event[3] + 100
  end
  call('EXISTS', KEYS[1], unpack(keys))
  if #events == 0 then return end
  call('SPUBLISH', prefix .. 'news', table.concat(news, ' '))
  local position, offset = tick(#events), call('HINCRBY', KEYS[1], 'bytes', bytes) - bytes
  for i, event in ipairs(events) do
    local route, type, body, to, note, due = unpack(event)
    offset = offset + #body + 100
    local more = (to ~= '' or due ~= '') and { 'to', to, 'note', note, 'due', due } or {}
    call('XADD', routes[route], whole(position + i - 1) .. '-0', 'type', type, 'body', body, 'time', now, 'offset', whole(offset), unpack(more))
  end
end`;

const SLOT_LIFE = 600_000;
/** Short, since heartbeats share the connection. */
const REPLICA_WAIT = 250;
const FIELDS = 7;
/**
 * Lua: a slot's last serial number. A `volatile-*` policy evicts keys that expire, so each has its time beside it, and a
 * new slot clears away some old ones.
 */
const SLOT = `
local senders, slot, serial = prefix .. 'senders', ARGV[1] .. ':' .. ARGV[2], tonumber(ARGV[3])
local last = tonumber((call('HGET', senders, slot) or '0'):match('%d+'))
local function record(number)
  if call('HSET', senders, slot, whole(number) .. ' ' .. whole(micros / 1000)) == 0 then return end
  local sample = call('HRANDFIELD', senders, 16, 'WITHVALUES')
  for i = 1, #sample, 2 do
    if micros / 1000 - sample[i + 1]:match(' (%d+)') > ${SLOT_LIFE} then call('HDEL', senders, sample[i]) end
  end
end`;
const APPEND_BODY = `${STORE}${SLOT}
local events, delayed = {}, {}
if serial <= last or micros / 1000 > tonumber(ARGV[4]) then
  return redis.error_reply('LATE the append came after its deadline')
end
for i = 5, #ARGV, ${FIELDS} do
  local event, delay = { unpack(ARGV, i, i + 5) }, ARGV[i + 6]
  if delay == '' then events[#events + 1] = event else
    event[6] = whole(math.ceil(micros / 1000 + delay))
    delayed[#delayed + 1] = event
  end
end
store(events, #delayed > 0)
for _, event in ipairs(delayed) do
  call('ZADD', prefix .. 'delayed', event[6], string.format('%016d', tick(1)) .. cmsgpack.pack(event))
  if event[4] ~= '' then call('HINCRBY', prefix .. 'delayed-counts', event[4], 1) end
  if call('ZCOUNT', prefix .. 'delayed', '-inf', event[6]) == 1 then call('SPUBLISH', prefix .. 'news', 'delayed') end
end
record(serial)`;

const APPEND = namespaceScript(APPEND_BODY, "");
/** Retries and replays are part of consuming, so a full server takes them. */
const APPEND_COPIES = namespaceScript(APPEND_BODY);
/** Says whether an append was stored. If not, it never will be. */
const RESOLVE = namespaceScript(`${SLOT}
if last == serial then return 1 end
record(serial + 1)`);

const isCopy = ({ note }: Outgoing): boolean => note !== undefined;

/**
 * An append that went unanswered may be stored, or still on its way. So each has a slot, in which the server keeps the
 * last serial number, and nothing more is sent until the server has said what became of it.
 */
export function appender(namespace: Namespace, replicas = 0): (batch: readonly Outgoing[]) => Promise<undefined[]> {
  const sender = newToken();
  const busySlots = new Set<number>();
  const doubts = new Set<{ slot: number; serial: number; batch: readonly Outgoing[] }>();
  /** With the era of the server that has each, since the next one may not. */
  const storedTokens = new Map<string, number>();
  let serials = 0;
  const resolveDoubts = singleFlight(async () => {
    for (const doubt of doubts) {
      const wasStored = await namespace.run(RESOLVE, [sender, doubt.slot, doubt.serial]);
      if (wasStored) for (const { token } of doubt.batch) storedTokens.set(token, namespace.link.era);
      doubts.delete(doubt);
      busySlots.delete(doubt.slot);
    }
  });
  return async (batch) => {
    while (doubts.size > 0) await resolveDoubts();
    const events =
      storedTokens.size === 0 ? batch : batch.filter(({ token }) => storedTokens.get(token) !== namespace.link.era);
    let [slot, deadline] = [0, Number.MAX_SAFE_INTEGER];
    while (busySlots.has(slot)) slot++;
    serials += 2;
    const [serial, args]: [number, Argument[]] = [serials, []];
    for (const {
      partition,
      type,
      body,
      to = "",
      note = "",
      due = "",
      delay = "",
      deadline: own = deadline,
    } of events) {
      args.push(routeOf(partition), type, typeof body === "string" ? body : Buffer.from(body), to, note, due, delay);
      deadline = Math.min(deadline, own);
    }
    busySlots.add(slot);
    try {
      const script = events.every(isCopy) ? APPEND_COPIES : APPEND;
      const stored = namespace.run(script, [sender, slot, serial, deadline, ...args]);
      // This bus's own readers need not wait for the news, since their reads follow the append on its connection.
      namespace.link.notify(new Set(events.map(({ partition }) => String(routeOf(partition)))));
      await stored;
      // A replica gets a copy before its original's ack, so consuming need not wait for one.
      const mustWait = replicas > 0 && !batch.every(isCopy);
      if (mustWait && (await namespace.link.call<number>("wait", [replicas, REPLICA_WAIT])) < replicas)
        throw unavailable(`Fewer than ${replicas} of Redis's replicas have confirmed the event`);
    } catch (error) {
      // The whole batch, since a server that has these events has those that were stored before them.
      if (hasCode(error, "UNAVAILABLE")) doubts.add({ slot, serial, batch });
      else busySlots.delete(slot);
      throw error;
    }
    busySlots.delete(slot);
    if (events !== batch) for (const { token } of batch) storedTokens.delete(token);
    return new Array<undefined>(batch.length);
  };
}
