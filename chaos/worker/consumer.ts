import { type Bus, PermanentError, RetryableError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import type { Fixes } from "../fixes.ts";
import type { HistoryWriter } from "../history.ts";
import { conductOf, GROUPS, type Payload } from "../traffic.ts";

export function defineGroups(bus: Bus, history: HistoryWriter, fixes: Fixes, id: number): void {
  GROUPS.forEach(({ name, patterns }, index) => {
    const group = bus.group(name, { concurrency: 64 });
    for (const pattern of patterns) {
      group.on(pattern, async (data, { attempt, signal }) => {
        const step = data as Payload;
        history.write("begin", id, [step], index);
        const aborted = (): void => history.write("abort", id, [step], index);
        if (signal.aborted) aborted();
        signal.addEventListener("abort", aborted);
        const { takes, ends, retryIn } = conductOf(step, attempt, history.now(), () => fixes.has(step, index));
        if (takes > 0) await sleep(takes, signal);
        signal.removeEventListener("abort", aborted);
        if (signal.aborted) return;
        history.write(ends, id, [step], index);
        if (ends === "fail") throw new RetryableError("Planned failure", { delay: retryIn });
        if (ends === "give-up") throw new PermanentError("Planned failure");
      });
    }
  });
}
