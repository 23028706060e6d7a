import { InvalidArgumentError, Option } from "commander";
import { MUTANTS } from "./bundle.ts";

export function positive(text: string): number {
  if (Number(text) > 0 && Number.isFinite(Number(text))) return Number(text);
  throw new InvalidArgumentError("Give a number above 0.");
}

export const mutantOption: Option = new Option("--mutant <name>", "run a broken build, which must fail").choices(
  Object.keys(MUTANTS),
);
