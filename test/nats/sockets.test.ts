import { Socket } from "node:net";
import { connect } from "@nats-io/transport-node";
import { expect } from "vitest";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";
import { onOwnServer } from "./own-server.ts";

describeWith("nats-server", natsServerPath, "the NATS client", () => {
  // The client has no public way to reach its sockets, and sockets.ts does nothing, silently, without these.
  onOwnServer("still has the private members that let go of dead sockets", {}, async (_, server) => {
    const nc = await connect({ servers: server.url });
    const { protocol } = nc as { protocol?: { dial?: unknown; transport?: { socket?: unknown; discard?: unknown } } };
    const members = [protocol?.dial, protocol?.transport?.discard, protocol?.transport?.socket];
    await nc.close();
    expect(members).toEqual([expect.any(Function), expect.any(Function), expect.any(Socket)]);
  });
});
