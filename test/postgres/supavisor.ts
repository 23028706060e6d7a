import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

/** An ErrorResponse as Supavisor writes its own: a severity, XX000 and a message, with no other field. */
function fatal(message: string) {
  const fields = Buffer.from(`SFATAL\0CXX000\0M${message}\0\0`);
  const head = Buffer.from("E....");
  head.writeInt32BE(fields.length + 4, 1);
  return Buffer.concat([head, fields]);
}

/** Imitates the errors of Supabase's pooler, in front of a real server. It pools nothing. */
export class SupavisorErrors implements AsyncDisposable {
  url = "";
  /** What every new connection is told. */
  refusal: string | undefined;
  /** For the next appends, in turn. One that is `stored` reaches the server, and its answer is replaced. */
  readonly failures: { message: string; stored: boolean }[] = [];
  readonly #sockets = new Set<Socket>();
  readonly #server = createServer();

  static async before({ url, port }: { url: string; port: number }) {
    const pooler = new SupavisorErrors();
    pooler.#server.on("connection", (client) => pooler.#link(client, connect(port, "127.0.0.1")));
    await once(pooler.#server.listen(0, "127.0.0.1"), "listening");
    pooler.url = url.replace(`:${port}/`, `:${(pooler.#server.address() as AddressInfo).port}/`);
    return pooler;
  }

  async [Symbol.asyncDispose]() {
    for (const socket of this.#sockets) socket.destroy();
    await once(this.#server.close(), "close");
  }

  #link(client: Socket, server: Socket) {
    let replacement: string | undefined;
    let isNew = true;
    for (const socket of [client, server]) this.#sockets.add(socket.setNoDelay().on("error", () => {}));
    client.on("close", () => server.destroy());
    client.on("data", (chunk) => {
      if (isNew && this.refusal) return void client.end(fatal(this.refusal));
      isNew = false;
      const failure = chunk.includes(".append(") && !chunk.includes("CREATE") ? this.failures.shift() : undefined;
      if (failure && !failure.stored) return void client.end(fatal(failure.message));
      replacement ??= failure?.message;
      server.write(chunk);
    });
    server.on("data", (chunk) => {
      if (!replacement) client.write(chunk);
      // ReadyForQuery comes after the commit.
      else if (chunk.includes("Z\0\0\0\x05I")) client.end(fatal(replacement));
    });
  }
}
