import { expect } from "vitest";
import { PermanentError } from "../../src/index.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  latch,
  publishSteps,
  type Rig,
  statsOf,
  until,
} from "../../src/testing/conformance/rig.ts";

export const DELETION = "the running handlers of a deleted group leave nothing for the next of its name";

export async function deleteUnderLoad(rig: Rig) {
  const deleted = latch();
  const signals: AbortSignal[] = [];
  const running = await rig.instance((bus) =>
    bus.group("g").on("step.*", async (_, { signal }) => {
      signals.push(signal);
      await deleted.opened;
      throw new PermanentError("Too late");
    }),
  );
  const admin = rig.bus();
  await Promise.all([Keyed, Loose].map((event) => publishSteps(admin, keysNamed(4), 1, event)));
  await until(() => signals.length === 8);
  await admin.deleteGroup("g");
  deleted.open();
  await running.stop();
  const reborn = await rig.instance((bus) => bus.group("g").on("step.*", () => {}));
  expect(await statsOf(reborn, "g")).toMatchObject({ backlog: 0, dead: 0 });
  expect(signals.map(({ reason }) => reason?.code)).toEqual(signals.map(() => "RESOURCE_LOST"));
}
