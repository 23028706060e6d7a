import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

interface Link {
  /** The client's, then the broker's. */
  readonly sockets: readonly [Socket, Socket];
  swallowing: boolean;
  heldUntil: number;
}

/** A TCP proxy on loopback, between clients and a test's own broker. */
export class TcpProxy implements AsyncDisposable {
  /** The broker's URL, with this proxy's port. */
  url = "";
  /** Milliseconds that each direction of every connection takes. */
  latency = 0;
  /** How many connections clients have made. */
  accepted = 0;
  /** What clients have sent since `hold`. */
  heldText = "";
  readonly #server = createServer((client) => this.#link(client));
  readonly #links = new Set<Link>();
  readonly #targetPort: number;
  #swallowsNew = false;

  private constructor(targetPort: number) {
    this.#targetPort = targetPort;
  }

  static async to(broker: { url: string; port: number }) {
    const proxy = new TcpProxy(broker.port);
    await once(proxy.#server.listen(0, "127.0.0.1"), "listening");
    proxy.url = broker.url.replace(`:${broker.port}`, `:${(proxy.#server.address() as AddressInfo).port}`);
    return proxy;
  }

  /** Closes every connection. New ones work. */
  cut() {
    this.#swallowsNew = false;
    for (const { sockets } of this.#links) for (const socket of sockets) socket.destroy();
    this.#links.clear();
  }

  /** Passes nothing more on the open connections, not even a close. A sender's buffers fill up, as on a dead link. */
  swallow({ newOnesToo = false } = {}) {
    this.#swallowsNew = newOnesToo;
    for (const link of this.#links) link.swallowing = true;
  }

  /** New connections work again. Those that were swallowed stay so. */
  admit() {
    this.#swallowsNew = false;
  }

  /** What is sent on the open connections arrives `ms` from now, in order. New ones are not held. */
  hold(ms: number) {
    for (const link of this.#links) link.heldUntil = performance.now() + ms;
  }

  /** Closes the broker's end of each connection, and lets the client hear nothing of it. */
  sever() {
    this.swallow();
    for (const { sockets } of this.#links) sockets[1].destroy();
  }

  /** Closes the client's end of each connection. What it had sent is still delivered, and then the close. */
  resetClients() {
    for (const { sockets } of this.#links) sockets[0].destroy(new Error("Reset by the proxy"));
  }

  async [Symbol.asyncDispose]() {
    this.cut();
    await once(this.#server.close(), "close");
  }

  #link(client: Socket) {
    const broker = connect(this.#targetPort, "127.0.0.1");
    const link: Link = { sockets: [client, broker], swallowing: this.#swallowsNew, heldUntil: 0 };
    this.#links.add(link);
    this.accepted++;
    client.on("data", (chunk) => {
      if (link.heldUntil > 0) this.heldText += chunk;
    });
    for (const [from, to] of [link.sockets, link.sockets.toReversed()] as [Socket, Socket][]) {
      const pass = this.#inOrder(link);
      from.allowHalfOpen = true;
      from.setNoDelay(true);
      from.on("data", (chunk) => (link.swallowing ? from.pause() : pass(() => to.destroyed || to.write(chunk))));
      from.on("end", () => pass(() => to.end()));
      from.on("error", () => pass(() => to.destroySoon()));
      from.on("close", () => to.destroyed && this.#links.delete(link));
    }
  }

  /** Gives a function that runs one direction's steps as they fall due. */
  #inOrder(link: Link) {
    let waiting = 0;
    let last = Promise.resolve();
    return (step: () => unknown) => {
      const due = Math.max(link.heldUntil, performance.now() + this.latency);
      if (waiting === 0 && due <= performance.now()) return link.swallowing || step();
      waiting++;
      last = last.then(async () => {
        if (due > performance.now()) await sleep(Math.max(0, due - performance.now()), undefined, { ref: false });
        waiting--;
        if (!link.swallowing) step();
      });
    };
  }
}
