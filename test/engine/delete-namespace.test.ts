import { expect, it } from "vitest";
import { type Bus, memory } from "../../src/index.ts";
import { Keyed, Rig } from "../../src/testing/conformance/rig.ts";

it("deletes the namespace on each of the bus's transports, or on none", async () => {
  const [home, second] = [memory(), memory()];
  await using rig = new Rig(home);
  const define = (bus: Bus) => bus.group("g", { transport: second }).on(Keyed, () => {});
  const bus = await rig.instance(define);
  const other = await rig.instance((bus) => bus.group("h").on(Keyed, () => {}));
  const look = () =>
    Promise.all(
      [home, second].map((transport) =>
        rig
          .bus({ transport, createNamespace: false })
          .stats()
          .then(
            ({ groups }) => groups[0]?.name,
            ({ code }) => code,
          ),
      ),
    );
  await expect(bus.deleteNamespace()).rejects.toMatchObject({ code: "CONFLICT" });
  expect(await look()).toEqual(["h", "g"]);
  await other.stop();
  await bus.deleteNamespace();
  expect(await look()).toEqual(["UNKNOWN_NAMESPACE", "UNKNOWN_NAMESPACE"]);
});

it("refuses a wrong option before it stops the bus", async () => {
  await using rig = new Rig(memory());
  const bus = await rig.consumer(Keyed, {}, () => {});
  await expect(bus.deleteNamespace({ storeRows: "drop" as never })).rejects.toMatchObject({ code: "INVALID_OPTION" });
  expect(bus.health().ok).toBe(true);
});
