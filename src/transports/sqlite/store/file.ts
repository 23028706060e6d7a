import { existsSync, realpathSync } from "node:fs";
import { busStopped, type Presence, unknownNamespace } from "../../../driver.ts";
import type { Client } from "../client/connect.ts";
import { Database, type Sql } from "../client/database.ts";
import { LockFile } from "../client/presence.ts";
import { deleteAll } from "../client/session.ts";
import { install } from "./tables.ts";

interface Connections {
  readonly Client: Client;
  readonly writer: Database;
  /** The writer may be in a handler's transaction, whose changes no other read may see. */
  readonly reader: Database;
}

/** A store's connections. They are open for as long as any session or transaction uses them. */
export class StoreFile {
  readonly #load: () => Promise<Client>;
  readonly #path: string;
  #opened: Promise<Connections> | undefined;
  #users = 0;

  constructor(load: () => Promise<Client>, path: string) {
    this.#load = load;
    this.#path = path;
  }

  /** If it resolves, call `release` once. */
  async use(namespace: string, mustExist: boolean): Promise<Connections> {
    this.#users++;
    this.#opened ??= this.#open(namespace, mustExist);
    try {
      return await this.#opened;
    } catch (error) {
      this.#users--;
      this.#opened = undefined;
      throw error;
    }
  }

  release({ writer, reader }: Connections): void {
    if (--this.#users > 0) return;
    this.#opened = undefined;
    reader.close();
    writer.close();
  }

  async #open(namespace: string, mustExist: boolean): Promise<Connections> {
    const Client = await this.#load();
    if (mustExist && !existsSync(this.#path)) throw unknownNamespace(namespace);
    const writer = new Database(Client, this.#path);
    try {
      await install(writer, namespace, mustExist);
      return { Client, writer, reader: new Database(Client, this.#path) };
    } catch (error) {
      writer.close();
      throw error;
    }
  }
}

/** One user's hold on the file, for one namespace. It connects when it is first used. */
export class Access {
  readonly file: StoreFile;
  readonly namespace: string;
  readonly #mustExist: boolean;
  #opened: Promise<Connections> | undefined;
  #presence: LockFile | undefined;
  #isClosed = false;

  constructor(file: StoreFile, namespace: string, mustExist: boolean) {
    this.file = file;
    this.namespace = namespace;
    this.#mustExist = mustExist;
  }

  async connections(): Promise<Connections> {
    if (this.#isClosed) throw busStopped();
    this.#opened ??= this.file.use(this.namespace, this.#mustExist).catch((error) => {
      this.#opened = undefined;
      throw error;
    });
    return this.#opened;
  }

  /** Sees what is committed, all as of one moment. */
  async read<T>(work: (sql: Sql) => T): Promise<T> {
    const { reader } = await this.connections();
    const sql = reader.in(this.namespace);
    return reader.read(() => {
      sql.run("BEGIN");
      try {
        return work(sql);
      } finally {
        if (reader.handle.inTransaction) sql.run("ROLLBACK");
      }
    });
  }

  async write<T>(work: (sql: Sql) => T, isDurable = true): Promise<T> {
    const { writer } = await this.connections();
    return writer.write(() => work(writer.in(this.namespace)), isDurable);
  }

  async deleteAll(table: string, where?: string, ...values: unknown[]): Promise<void> {
    const { writer } = await this.connections();
    await deleteAll({ database: writer, sql: writer.in(this.namespace) }, table, where, ...values);
  }

  /** Among the processes of the bus whose events are in `path`. */
  async presenceAt(path: string): Promise<Presence | undefined> {
    const { Client } = await this.connections();
    if (!this.#isClosed && !this.#presence && existsSync(path))
      this.#presence = new LockFile(Client, realpathSync(path));
    return this.#presence;
  }

  async close(): Promise<void> {
    if (this.#isClosed) return;
    this.#isClosed = true;
    const connections = await this.#opened?.catch(() => undefined);
    if (connections) this.file.release(connections);
    this.#presence?.close();
  }
}
