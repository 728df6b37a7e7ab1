# Sets up a session's shell, which reads its lines from the supervisor on stdin and answers there too.
#
# The shell is interactive, because only then does it outlive an error, or drop a line at SIGINT. Each line runs
# as the PROMPT_COMMAND, where bash does not announce its background jobs. Between lines, output goes nowhere.
set +H +o history -E
shopt -u promptvars checkwinsize
shopt -s execfail
unset HISTFILE MAILCHECK PROMPT_COMMAND PS0 PS1 PS2
__cavetrio_status=0 __cavetrio_line= __cavetrio_stop= __cavetrio_errexit= __cavetrio_sigint=

__cavetrio_return() { builtin return "$1"; }

# Text that is read anew each time has backslashes, which keep a line's aliases away from it.
__cavetrio_run='\builtin unset PROMPT_COMMAND
\builtin export -n __cavetrio_line
\__cavetrio_return "$__cavetrio_status" && \builtin :
\builtin eval -- "$__cavetrio_line" </dev/null >|"$__cavetrio_stdout" 2>|"$__cavetrio_stderr"
__cavetrio_status=$? __cavetrio_line=
\builtin unset PROMPT_COMMAND PS0 PS1 PS2'

# Puts back what dropping the line took away, and reports the line's status under the name in $1.
__cavetrio_end() {
    # Bash drops a line by itself if it cannot fork, or if a program that it waits for dies of SIGINT.
    __cavetrio_failure=$?
    [[ ! $__cavetrio_line ]] || __cavetrio_status=$((__cavetrio_failure ? __cavetrio_failure : 1))
    [[ ! $__cavetrio_errexit ]] || builtin set -e
    builtin eval "$__cavetrio_sigint"
    builtin unset PROMPT_COMMAND PS0 PS1 PS2 TMOUT
    __cavetrio_line= __cavetrio_stop= __cavetrio_errexit= __cavetrio_sigint=
    builtin printf '%s %d\n' "$1" "$__cavetrio_status" >&0
}

__cavetrio_drop_line() {
    __cavetrio_line= __cavetrio_sigint=$(builtin trap -p INT)
    builtin trap - INT
    builtin kill -INT "$$"
    builtin :
}

# Under `set -e`, a failure ends the line rather than the shell.
trap '{
    __cavetrio_failure=$?
    if [[ $__cavetrio_line && $BASHPID = $$ && ( $__cavetrio_stop || $- = *e* ) ]]; then
        [[ $- != *e* ]] || __cavetrio_errexit=1
        \builtin set +e
        __cavetrio_status=${__cavetrio_stop:-$__cavetrio_failure}
        \__cavetrio_drop_line
    fi
} 2>/dev/null' ERR

# The supervisor stops a line with this signal. Its trap may run inside the one above, which would never fire
# again if the line were dropped from there. So it leaves the dropping to that trap, unless a line has replaced it.
trap '{
    if [[ $__cavetrio_line ]]; then
        [[ $- != *e* ]] || __cavetrio_errexit=1
        \builtin set +e
        __cavetrio_stop=130 __cavetrio_status=130
        \builtin false
        [[ $(\builtin trap -p ERR) = *__cavetrio_* ]] || \__cavetrio_drop_line
    fi
} 2>/dev/null' 62
