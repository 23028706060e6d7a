import assert from "node:assert/strict";
import { type Bus, PermanentError } from "../../index.ts";
import { type Cases, Keyed, Loose, publishSteps, type Rig, statsOf, until, untilDead, untilSettled } from "./rig.ts";

const UNKNOWN = { code: "UNKNOWN_NAMESPACE" };

/** Leaves group "g" with one dead letter, a backlog of two, and no instance. */
async function fill(rig: Rig, namespace: string): Promise<void> {
  const refuse = (): Promise<never> => Promise.reject(new PermanentError("no"));
  const define = (bus: Bus): unknown => bus.group("g").on("step.*", refuse);
  const consumer = await rig.instance(define, { namespace, partitions: 2 });
  await publishSteps(consumer, ["dead"], 1);
  await untilDead(consumer, "g", 1);
  await untilSettled(consumer, "g");
  await consumer.stop();
  const publisher = rig.bus({ namespace });
  await Promise.all([Keyed, Loose].map((event) => publishSteps(publisher, ["waiting"], 1, event)));
  await publisher.stop();
}

export const namespaces: Cases = {
  async "deleteNamespace removes its namespace, and no other"(rig) {
    const neighbour = `${rig.namespace}.g`;
    await Promise.all([fill(rig, rig.namespace), fill(rig, neighbour)]);
    await rig.bus().deleteNamespace();
    await assert.rejects(rig.bus({ createNamespace: false }).stats(), UNKNOWN);
    await assert.rejects(rig.bus().deleteNamespace(), UNKNOWN);
    assert.deepEqual(await statsOf(rig.bus({ namespace: neighbour }), "g"), { backlog: 2, dead: 1, instances: 0 });

    const seen: string[] = [];
    const define = (bus: Bus): unknown => bus.group("g").on(Keyed, ({ key }) => seen.push(key));
    const successor = await rig.instance(define, { partitions: 1 });
    await publishSteps(successor, ["new"], 1);
    await until(() => seen.length > 0);
    await untilSettled(successor, "g");
    assert.deepEqual([seen, await successor.deadLetters("g").count()], [["new"], 0]);
  },

  async "deleteNamespace is refused while another instance runs, and stops its own"(rig) {
    const seen: string[] = [];
    const define = (bus: Bus): unknown => bus.group("g").on(Keyed, ({ key }) => seen.push(key));
    const running = await rig.instance(define, { partitions: 1 });
    await assert.rejects(rig.bus().deleteNamespace(), { code: "CONFLICT", message: /running instances of group "g"/ });
    await publishSteps(running, ["after"], 1);
    await until(() => seen.length > 0);
    await running.deleteNamespace();
    await assert.rejects(publishSteps(running, ["late"], 1), { code: "BUS_STOPPED" });
    await assert.rejects(rig.bus({ createNamespace: false }).stats(), UNKNOWN);
  },
};
