import { once } from "node:events";
import { type ServeOptions, serveDashboard } from "../ui/index.ts";
import { type GlobalOptions, withBus } from "./connect.ts";
import { interruptibly, printResult } from "./terminal.ts";

export function ui(options: GlobalOptions & ServeOptions & { origin?: string[] }): Promise<void> {
  const { namespace, port, host, token, readOnly, title = namespace, origin: origins } = options;
  return withBus(options, async (bus) => {
    const { url, close } = await serveDashboard(bus, { port, host, token, readOnly, title, origins });
    try {
      // A wrong URL or namespace fails here, and not in the page. `setup` would also start the outbox relay.
      await bus.stats();
      await interruptibly(async (signal) => {
        const interrupted = once(signal, "abort");
        await printResult(options, { url }, `The dashboard of namespace "${namespace}" is at ${url}`, "Ctrl-C stops.");
        await interrupted;
      });
    } finally {
      await close();
    }
  });
}
