/** An instance that fails step 1 of every key but the healthy ones, until it is told that all is mended. */
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { createBus, PermanentError } from "../../dist/index.js";
import { fromUrl } from "../../dist/url.js";

export interface Progress {
  readonly handled: number;
  readonly healthy: number;
  readonly disorder: number;
  /** In bytes. `heap` is what is live, and is measured only when asked for. */
  readonly heap: number;
  readonly peak: number;
}

const { url, namespace } = JSON.parse(process.argv[2]);
setFlagsFromString("--expose-gc");
const collect = runInNewContext("gc");
const last = new Map<string, number>();
let [handled, healthy, disorder, isMended] = [0, 0, 0, false];

const bus = createBus({
  transport: fromUrl(url),
  namespace,
  hooks: { onError: (error) => error.code === "HANDLER_FAILED" || console.error(error.message) },
});
bus.group("g").on("step", (data, { key = "" }) => {
  if (key.startsWith("healthy")) return void healthy++;
  if (!isMended) throw new PermanentError("broken");
  if (data !== (last.get(key) ?? 0) + 1) disorder++;
  last.set(key, data as number);
  handled++;
});
process.on("message", (message) => {
  isMended ||= message === "mend";
  if (message === "measure") collect();
  const { heapUsed: heap } = process.memoryUsage();
  process.send?.({ handled, healthy, disorder, heap, peak: process.resourceUsage().maxRSS * 1024 } satisfies Progress);
});
await bus.start();
process.send?.("started");
