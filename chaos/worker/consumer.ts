import { type Bus, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import type { HistoryWriter, Step } from "../history.ts";
import { conductOf, GROUPS } from "../traffic.ts";

export function defineGroups(bus: Bus, history: HistoryWriter, id: number): void {
  GROUPS.forEach(({ name, patterns }, index) => {
    const group = bus.group(name, { concurrency: 64 });
    for (const pattern of patterns) {
      group.on(pattern, async (data, { attempt, signal }) => {
        const step = data as Step;
        history.write("begin", id, [step], index);
        const aborted = (): void => history.write("abort", id, [step], index);
        if (signal.aborted) aborted();
        signal.addEventListener("abort", aborted);
        const { takes, ends } = conductOf(step, attempt);
        if (takes > 0) await sleep(takes, signal);
        signal.removeEventListener("abort", aborted);
        if (signal.aborted) return;
        history.write(ends, id, [step], index);
        if (ends === "fail") throw new Error("Planned failure");
        if (ends === "give-up") throw new PermanentError("Planned failure");
      });
    }
  });
}
