import { Socket } from "node:net";
import { AckPolicy, jetstreamManager, type StoredMsg } from "@nats-io/jetstream";
import { connect, type Msg } from "@nats-io/transport-node";
import { expect } from "vitest";
import { until } from "../../src/testing/conformance/rig.ts";
import * as internals from "../../src/transports/nats/client/internals.ts";
import { stampOf } from "../../src/transports/nats/consume/entry.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

describeWith("nats-server", natsServerPath, "the NATS client", () => {
  // The client has no public way to reach its sockets, and internals.ts does nothing, silently, without these.
  onOwnServer("still has the private members that let go of dead sockets", {}, async (_, server) => {
    const nc = await connect({ servers: server.url });
    const { protocol } = nc as { protocol?: { dial?: unknown; transport?: { socket?: unknown; discard?: unknown } } };
    const members = [protocol?.dial, protocol?.transport?.discard, protocol?.transport?.socket];
    await nc.close();
    expect(members).toEqual([expect.any(Function), expect.any(Function), expect.any(Socket)]);
  });

  onOwnServer("can still end the statuses of a connection that stays open", {}, async (_, server) => {
    const nc = await connect({ servers: server.url });
    const statuses = nc.status();
    const next = statuses[Symbol.asyncIterator]().next();
    internals.stopStatuses(statuses);
    expect([(await next).done, nc.isClosed()]).toEqual([true, false]);
    await nc.close();
  });

  onOwnServer("and the server still write, size and ack a message as lanebus expects", {}, async (_, server) => {
    const nc = await connect({ servers: server.url });
    const jsm = await jetstreamManager(nc);
    await jsm.streams.add({ name: "S", subjects: ["s"] });
    await jsm.consumers.add("S", { durable_name: "C", ack_policy: AckPolicy.Explicit });
    const headers = new internals.PooledHeaders();
    headers.headers.set("A b", ["1", "2"]);
    expect(internals.isPubAck(await nc.request("s", "body", { timeout: 5000, headers }))).toBe(true);
    const wrong = internals.uncheckedHeaders([["Nats-Expected-Last-Sequence", "9"]]);
    expect(internals.isPubAck(await nc.request("s", "", { timeout: 5000, headers: wrong }))).toBe(false);

    const pulled = await new Promise<Msg>((resolve) => {
      nc.subscribe("inbox", { callback: (_, message) => resolve(message) });
      nc.publish("$JS.API.CONSUMER.MSG.NEXT.S.C", "1", { reply: "inbox" });
    });
    const stored = (await jsm.streams.getMessage("S", { seq: 1 })) as StoredMsg;
    expect([...(internals.readHeaders(pulled) ?? [])]).toEqual([...headers]);
    expect([...internals.readStoredHeaders(stored)]).toEqual([...headers]);
    expect(internals.sizeOf(pulled)).toBe(`s${pulled.reply}${headers}body`.length);

    const ack = internals.ackSubjectOf("S", "C", 1, stored.timestamp);
    expect(stampOf(ack).time).toBe(stampOf(pulled.reply as string).time);
    nc.publish(ack);
    await until(async () => (await jsm.consumers.info("S", "C")).num_ack_pending === 0);
    await nc.close();
  });
});
