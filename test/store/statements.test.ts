import { expect, it } from "vitest";
import { splitStatements } from "../../src/transports/postgres/store/statements.ts";

it.each([
  ["Begin/* a /* b; */ c; */WORK -- d; e\n;; commit", ["begin work", "commit"]],
  [String.raw`SELECT 'a;''b\'; END`, ["select ' '", "end"]],
  [String.raw`SELECT E'a\';''\\'; END`, ["select '", "end"]],
  ["SELECT E'a'\n'\\';'; END", ["select '", "end"]],
  [String.raw`SELECT date'\'; END`, ["select date '", "end"]],
  [`SELECT "a;""'"; END`, [`select "a;" "'"`, "end"]],
  ["DO $é$ BEGIN $$; END $é$; END", ["do '", "end"]],
  ["SELECT a$b$, $1; END; SELECT a$b$", ["select a$b$ $ 1", "end", "select a$b$"]],
  ["SELECT begin atomic; END", ["select begin atomic", "end"]],
  ["CREATE RULE r DO (a; b); END", ["create rule r do ( a ; b )", "end"]],
  ["CREATE PROCEDURE p BEGIN ATOMIC END; END", ["create procedure p begin atomic end", "end"]],
  ["CREATE FUNCTION f BEGIN ATOMIC CASE END; END; END", ["create function f begin atomic case end ; end", "end"]],
  ["COMMIT /* open", ["commit /*"]],
  ["SELECT 'open; END", ["select '"]],
])("splits %j as PostgreSQL does", (text, outlines) => {
  expect(splitStatements(text).map(({ outline }) => outline)).toEqual(outlines);
});
