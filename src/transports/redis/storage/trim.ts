import type { TrimPolicy } from "../../../driver.ts";
import { infoField } from "../client/errors.ts";
import { type Namespace, namespaceScript } from "./namespace.ts";

/** Times and offsets both rise along a route, so it finds the last entry that may go by halving. */
const TRIM = namespaceScript(`
local olderThan, offset = tonumber(ARGV[1]), (call('HGET', KEYS[1], 'bytes') or 0) - ARGV[2]
for route = 0, #ARGV - 3 do
  local key, gone, high = prefix .. 'route:' .. route, 0, tonumber(ARGV[route + 3])
  local from = 1
  while gone < high do
    local entry = call('XRANGE', key, whole(from), whole(high), 'COUNT', 1)[1]
    if entry and (tonumber(entry[2][6]) <= olderThan or tonumber(entry[2][8]) <= offset) then gone = tonumber(entry[1]:match('%d+'))
    else high = from - 1 end
    from = gone + math.ceil((high - gone) / 2)
  end
  if gone > 0 then call('XTRIM', key, 'MINID', whole(gone + 1)) end
end`);

const NEARLY_FULL = 0.8;

/** The default retention gives way to new events: on a server that is nearly full, it keeps no settled ones. */
export async function trim(namespace: Namespace, { floors, olderThan, memoryBudget }: TrimPolicy): Promise<void> {
  const info = String(await namespace.link.call("info", ["memory"]));
  const isTight =
    Number(infoField(info, "used_memory")) > NEARLY_FULL * (Number(infoField(info, "maxmemory")) || Infinity);
  const budget = memoryBudget === Infinity ? Number.MAX_SAFE_INTEGER : isTight ? 0 : memoryBudget;
  await namespace.run(TRIM, [olderThan, budget, ...floors]);
}
