import { expect, it } from "vitest";
import { PermanentError, type Transport } from "../../src/index.ts";
import { Keyed, Loose, publishSteps, Rig, until, untilDead, untilParked } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";

/** A namespace with a group of each kind, dead letters, a parked key, delays, a crash count, a relay's term and a deleted group. */
async function useEverything(rig: Rig, transport: Transport) {
  const bus = await rig.instance(
    (bus) => {
      for (const name of ["g", "retired"]) bus.group(name).on("*", () => Promise.reject(new PermanentError("no")));
      bus.group("loose", { ordered: false }).on("*", () => {});
      bus.group("everyone", { broadcast: true }).on("*", () => {});
    },
    { partitions: 2 },
  );
  await Promise.all([Keyed, Loose].map((event) => publishSteps(bus, ["a"], 1, event)));
  await bus.publish(Keyed, { key: "a", n: 2 }, { delay: 600_000 });
  await bus.publish(Keyed, { key: "a", n: 3 });
  for (const name of ["g", "retired"]) {
    await untilDead(bus, name, 2);
    await untilParked(bus, name, { keys: 1, events: 1 });
  }
  await bus.deleteGroup("retired");
  await bus.stop();
  const settings = { namespace: rig.namespace, service: "test", partitions: undefined, retention: undefined };
  const connection = await transport.open({ ...settings, report() {} });
  await connection.starts("g").write("0".repeat(32), 1);
  const event = { type: "a", body: "{}", partition: undefined, to: undefined, delay: undefined, note: undefined };
  const fencing = { token: "token", term: "term", deadline: connection.now() + 60_000 };
  expect(await connection.append([{ ...event, ...fencing }])).toEqual([undefined]);
  await connection.close();
}

/**
 * Follows the conformance cases, on their broker. `contents` names all that the broker holds of any namespace, and
 * `cutShort` deletes a part of one, as a deletion that was interrupted would have.
 */
export function itLeavesNothing(
  url: () => string,
  contents: () => Promise<string[]>,
  cutShort: (namespace: string) => Promise<unknown>,
) {
  // A broker may take a moment over what goes with a connection or a lease.
  async function expectEmpty() {
    let left: string[] = [];
    const isEmpty = async () => {
      left = await contents();
      return left.length === 0;
    };
    await until(isEmpty, () => left);
  }

  it("the suite has left nothing on the broker", expectEmpty);

  it.each(["whole", "half deleted"])("deleteNamespace leaves nothing of a namespace that is %s", async (state) => {
    await using rig = new Rig(fromUrl(url()));
    await useEverything(rig, fromUrl(url()));
    if (state !== "whole") await cutShort(rig.namespace);
    expect(await contents()).not.toEqual([]);
    await rig.bus().deleteNamespace();
    await expectEmpty();
    expect(rig.errors.filter((error) => !/HANDLER_FAILED|RESOURCE_LOST/.test(Object(error).code))).toEqual([]);
  });
}
