import type { Bus, BusEvent } from "../index.ts";
import { type GlobalOptions, withBus } from "./connect.ts";
import { dataAsText, eventAsJson } from "./event.ts";
import { interruptibly, print, printNotice } from "./terminal.ts";

const HEALTH_INTERVAL = 250;

interface TailOptions extends GlobalOptions {
  key?: string;
  limit?: number;
}

function lineOf(event: BusEvent): string {
  const type = event.revision > 1 ? `${event.type}@${event.revision}` : event.type;
  return [event.time ?? "-", type, event.key ?? "-", dataAsText(event)].join("  ");
}

/** The bus reports an outage, but not its end, so a quiet tail would look cut off for ever. */
function announceRecoveries(bus: Bus, options: GlobalOptions): void {
  let wasDown = false;
  setInterval(() => {
    const { ok } = bus.health();
    if (ok && wasDown) printNotice(options, "The broker is back.");
    wasDown = !ok;
  }, HEALTH_INTERVAL).unref();
}

export function tail(pattern: string, options: TailOptions): Promise<void> {
  const { json, key, namespace } = options;
  let left = options.limit ?? Infinity;
  return withBus(options, async (bus) => {
    const events = await bus.tail(pattern);
    announceRecoveries(bus, options);
    await interruptibly(async (signal) => {
      signal.addEventListener("abort", () => void events.return?.());
      printNotice(options, `Listening for ${pattern} in namespace "${namespace}". Ctrl-C stops.`);
      for await (const event of events) {
        if (key !== undefined && event.key !== key) continue;
        const written = await print([json ? JSON.stringify(eventAsJson(event)) : lineOf(event)]);
        if (!written || --left === 0) break;
      }
    });
  });
}
