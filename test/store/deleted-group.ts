import { expect } from "vitest";
import type { Bus } from "../../src/index.ts";
import { Keyed, until } from "../../src/testing/conformance/rig.ts";
import type { Desk } from "./desk.ts";

/** Sends the event with this id to the bus's first group, and tells whether its handler got it. */
export async function isHandled(bus: Bus, id: string) {
  const counts = () => bus.health().groups[0] ?? expect.fail("no group");
  const { handled, duplicates } = counts();
  await bus.publish(Keyed, { key: "a", n: 1 }, { id });
  await until(() => counts().handled + counts().duplicates > handled + duplicates);
  return counts().handled > handled;
}

export const inboxGroup = (bus: Bus) => bus.group("g", { inbox: true }).on(Keyed, () => {});

/** The group is deleted twice, by a bus that has no store, while another runs it. */
export async function expectDeletedGroupsIdsDoNotCount(desk: Desk) {
  const admin = desk.bus({ store: undefined });
  for (const isLast of [false, false, true]) {
    const first = await desk.instance(inboxGroup);
    expect(await isHandled(first, "1")).toBe(true);
    await first.stop();
    // A new binding rewrites the group's record.
    const second = await desk.instance((bus) => inboxGroup(bus).on("other", () => {}));
    expect(await isHandled(second, "1")).toBe(false);
    if (isLast) return;
    await admin.deleteGroup("g");
    await until(() => !second.health().ok);
  }
}

/** The group is reset while it runs, by a bus that has no store. */
export async function expectIdsBeforeResetDoNotCount(desk: Desk) {
  const bus = await desk.instance(inboxGroup);
  expect(await isHandled(bus, "1")).toBe(true);
  await desk.bus({ store: undefined }).resetGroup("g", { from: "now" });
  expect([await isHandled(bus, "1"), await isHandled(bus, "1")]).toEqual([true, false]);
}
