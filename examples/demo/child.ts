import { fromUrl } from "lanebus/url";
import type { ChildMessage, CopySettings } from "./copies.ts";
import { createService } from "./service.ts";

const { url, namespace, group } = JSON.parse(process.env.DEMO_COPY as string) as CopySettings & { url: string };

/** The parent answers each message, in order. */
const unanswered: ((accepted: boolean) => void)[] = [];
process.on("message", (accepted: boolean) => unanswered.shift()?.(accepted));

function tell(message: ChildMessage): Promise<boolean> {
  return new Promise((resolve) => {
    unanswered.push(resolve);
    if (process.connected) process.send?.(message, () => {});
  });
}

const bus = createService(fromUrl(url), namespace, group, tell);

// This also comes if the parent is killed, so no copy outlives it.
process.once("disconnect", () => void bus.stop({ timeout: 0 }).finally(() => process.exit()));
// Ctrl-C reaches every process on the terminal. The parent winds the copies down.
process.on("SIGINT", () => {});
if (!process.connected) process.exit();

await bus.start();
await tell({ kind: "ready" });
